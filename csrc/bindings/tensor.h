// A torch tensor as an argument. It is read through DLPack's C exchange table, whose layout is fixed for each
// major version of DLPack, so no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/scalar.h"

namespace roiops::bindings {

namespace py = pybind11;
using namespace py::literals;

// DLPack's DLDataType.
struct Element {
  uint8_t code, bits;
  uint16_t lanes = 1;

  bool operator==(Element other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
};

constexpr Element kInt16{0, 16}, kInt32{0, 32}, kInt64{0, 64}, kFloat32{2, 32}, kFloat64{2, 64};
constexpr Element kFloats[] = {{2, 16}, {4, 16}, kFloat32, kFloat64};  // in the order of DType
constexpr int32_t kCpu = 1, kCuda = 2;

// The fields up to `object` are DLPack's DLTensor.
struct Tensor {
  char* base;
  int32_t device_type, device_index, rank;
  Element element;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
  py::handle object;

  void* data() const { return base + byte_offset; }
  // Dimensions count from the last, which is -1. Missing leading ones have size 1.
  int64_t size(int dim) const { return rank + dim < 0 ? 1 : shape[rank + dim]; }
  int64_t stride(int dim) const { return rank + dim < 0 ? 0 : strides[rank + dim]; }
  // The precision in which kernels compute on this tensor.
  Element work() const { return element == kFloat64 ? kFloat64 : kFloat32; }
};

inline DType dtype_of(Element element) {
  for (int i = 0; i < 4; ++i) {
    if (element == kFloats[i]) return DType{i};
  }
  throw py::type_error("the core needs a tensor of floats here");
}

// DLPack's DLPackExchangeAPI. Its functions give -1 and set a Python error if they fail.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  const ExchangeTable* older;
  void* owning_conversions[3];
  int (*view)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

// Set when the module is imported.
inline const ExchangeTable* exchange;
inline py::handle torch, tensor_type, get_num_threads;

}  // namespace roiops::bindings

template <>
struct pybind11::detail::type_caster<roiops::bindings::Tensor> {
  PYBIND11_TYPE_CASTER(roiops::bindings::Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    using namespace roiops::bindings;
    if (!PyObject_TypeCheck(source.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()))) return false;
    if (exchange->view(source.ptr(), &value) != 0) throw error_already_set();
    value.object = source;
    return true;
  }
};
