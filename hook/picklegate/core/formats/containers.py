# FORWARD
from picklegate.core.formats import compression, npy, sniff, tars, zipdir
from picklegate.core.formats import zips as layouts

sb3 = layouts
layouts.recognise = layouts.layout_of
zipdir.MAGIC = sniff.ZIP_MAGIC
__all__ = ["compression", "layouts", "npy", "sb3", "tars", "zipdir"]
