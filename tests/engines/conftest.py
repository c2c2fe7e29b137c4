import os

os.environ["DEEPSELECT"] = "all"
# The engines' Triton kernels then run in Triton's interpreter, which vLLM allows with no GPU.
os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
