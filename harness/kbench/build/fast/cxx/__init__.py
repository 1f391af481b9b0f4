"""Just enough reading of C++ and CUDA to move whole declarations. Pure functions of text."""
