# FORWARD
from picklegate.commands.init import snippets as snippets
