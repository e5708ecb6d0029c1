// Turns a failed launch into an exception.
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace roiops::cuda {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error in roiops: ") + cudaGetErrorString(error));
}

void refuse(const char* reason) { throw std::invalid_argument(reason); }

}  // namespace roiops::cuda
