// The module roiops._core. It describes the build, and each family's file adds its own ops.
#include <algorithm>

#include "bindings/call.h"
#include "common/probe.h"
#include "cpu/instruction_sets.h"

namespace roiops::bindings {
namespace {

void find_torch() {
  torch = py::module_::import("torch").release();
  tensor_type = py::object(torch.attr("Tensor")).release();
  get_num_threads = py::object(torch.attr("get_num_threads")).release();
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    exchange = capsule.cast<py::capsule>().get_pointer<const ExchangeTable>();
  }
  while (exchange && exchange->major_version != 1) exchange = exchange->older;
  if (!exchange || !exchange->view) {
    throw py::import_error("roiops needs a torch with version 1 of DLPack's exchange table: 2.11 or later");
  }
}

// Whether the kernels can read every tensor's values straight from its memory. They cannot for views with the
// negative bit, lazy zeros, meta and sparse tensors, torch.func's leftover wrappers, and tensors whose
// storage was shrunk.
bool have_readable_data(const py::list& tensors) {
  const auto name = [](const char* text) { return PyUnicode_InternFromString(text); };
  static PyObject *const is_neg = name("is_neg"), *const storage = name("untyped_storage"),
                         *const nbytes = name("nbytes"), *const offset = name("storage_offset");
  const auto call = [](py::handle object, PyObject* method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method);
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  };
  for (py::handle object : tensors) {
    Tensor tensor;
    if (!py::isinstance(object, tensor_type) || exchange->view(object.ptr(), &tensor) != 0) {
      return PyErr_Clear(), false;
    }
    if (tensor.device_type != kCpu && tensor.device_type != kCuda) return false;
    if (std::count(tensor.shape, tensor.shape + tensor.rank, 0)) continue;
    if (!tensor.base || call(object, is_neg).ptr() == Py_True) return false;
    int64_t end = call(object, offset).cast<int64_t>() + 1;
    for (int dim = 0; dim < tensor.rank; ++dim) end += (tensor.shape[dim] - 1) * tensor.strides[dim];
    if (end * (tensor.element.bits / 8) > call(call(object, storage), nbytes).cast<int64_t>()) return false;
  }
  return true;
}

void describe_build(py::module_& module) {
  module.attr("max_levels") = kMaxLevels;
  py::module_ cpu = module.def_submodule("cpu");
  cpu.def("instruction_sets", cpu::instruction_sets);
  cpu.def("instruction_set", [] { return cpu::instruction_set().name; });
  cpu.def("select_instruction_set", cpu::select_instruction_set, "name"_a);
#ifdef ROIOPS_CUDA_VERSION
  py::module_ cuda = module.def_submodule("cuda");
  cuda.attr("version") = ROIOPS_CUDA_VERSION;
  cuda.attr("architectures") = ROIOPS_CUDA_ARCHITECTURES;
  cuda.def("probe", [] {
    const cuda::Probe found = cuda::probe();
    return py::make_tuple(found.error, found.description, found.driver_version);
  });
  const auto select = [](const std::string& name) {
    using Path = cuda::PoolingPath;
    cuda::pooling_path = name == "blocks"     ? Path::kBlocks
                         : name == "elements" ? Path::kElements
                                              : Path::kChosen;
  };
  cuda.def("select_pooling_path", select, "name"_a);
#else
  module.attr("cuda") = py::none();
#endif
}

}  // namespace
}  // namespace roiops::bindings

PYBIND11_MODULE(ROIOPS_MODULE, module) {
  using namespace roiops::bindings;
  find_torch();
  describe_build(module);
  module.def("have_readable_data", have_readable_data, "tensors"_a);
  for (Family::Define define : Family::all()) define(module);
}
