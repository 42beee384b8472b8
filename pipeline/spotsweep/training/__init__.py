"""Training one network. Needs only torch, NumPy, safetensors, timm and the sweep file's types."""
