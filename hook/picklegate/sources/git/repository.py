# FORWARD
from picklegate.sources.git import DELETED as DELETED
from picklegate.sources.git import SUBMODULE as SUBMODULE
from picklegate.sources.git import SYMLINK as SYMLINK
from picklegate.sources.git import Listing as Listing
from picklegate.sources.git import Recorded as Recorded
from picklegate.sources.git import Repository as Repository
from picklegate.sources.git import is_null_id as is_null_id
