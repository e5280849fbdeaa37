# FORWARD
from picklegate.sources.lfs import fetch_each as fetch_each
