"""Training one network. This package needs only torch, NumPy, safetensors, timm and the sweep file's types."""
