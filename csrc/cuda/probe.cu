// All files are compiled for the same architectures, so if the driver can load one kernel it can load all.
// Asking for a kernel's attributes makes it pick the machine code or compile the PTX, as a launch would.
#include <cuda_runtime.h>

#include "common/probe.h"

namespace roiops::cuda {
namespace {

__global__ void never_launched() {}

}  // namespace

Probe probe() {
  // While torch captures a graph, a call that allocates would invalidate the capture in any stricter mode.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  const bool relaxed = cudaThreadExchangeStreamCaptureMode(&mode) == cudaSuccess;
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, never_launched);
  if (relaxed) cudaThreadExchangeStreamCaptureMode(&mode);
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  cudaGetLastError();  // each copy of the runtime has its own last error, so this leaves torch's alone
  return {error, cudaGetErrorString(error), driver_version};
}

}  // namespace roiops::cuda
