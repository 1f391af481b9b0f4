// The one header of c10/cuda that torch's CPU wheel lacks. This folder is searched last.
#pragma once
#define C10_CUDA_BUILD_SHARED_LIBS
