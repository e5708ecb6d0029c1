// Whether our kernels can run on the thread's current GPU.
#pragma once

namespace roiops::cuda {

struct Probe {
  int error;  // a cudaError_t, which is 0 if they can
  const char* description;
  int driver_version;  // the newest CUDA that the driver supports, as 1000 * major + 10 * minor, or 0 for
                       // none
};

// Launches nothing, leaves no error pending, and may be called while a stream is being captured.
Probe probe();

}  // namespace roiops::cuda
