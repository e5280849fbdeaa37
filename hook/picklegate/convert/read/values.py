# FORWARD
from picklegate.convert.meaning import is_module as is_module
from picklegate.convert.meaning import is_training_arguments as is_training_arguments
