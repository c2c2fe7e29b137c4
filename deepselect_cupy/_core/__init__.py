"""Arrays as layouts, and checks of arguments. Nothing here knows of CUDA."""
