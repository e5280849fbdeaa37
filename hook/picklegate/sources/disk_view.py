# FORWARD
from picklegate.sources.view import DiskView as DiskView
