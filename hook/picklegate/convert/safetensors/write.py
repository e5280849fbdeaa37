# FORWARD
from picklegate.convert.to_safetensors import OnBytes as OnBytes
