#include "bindings/tensor.h"

#include <pybind11/gil_safe_call_once.h>

namespace py = pybind11;

namespace basalt {
namespace {

py::handle to_dlpack() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> function;
  const auto find = [] { return py::module_::import("torch.utils.dlpack").attr("to_dlpack"); };
  return function.call_once_and_store_result(find).get_stored();
}

// Null with a torch that is too old to have it.
const dlpack::Exchange* exchange_table() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<const dlpack::Exchange*> table;
  const auto find = []() -> const dlpack::Exchange* {
    constexpr char kName[] = "dlpack_exchange_api";
    const py::object tensor = py::module_::import("torch").attr("Tensor");
    const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
    const auto* found =
        static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    return found->major_version == dlpack::kMajorVersion && found->describe ? found : nullptr;
  };
  return table.call_once_and_store_result(find).get_stored();
}

struct Torch {
  py::object tensor, parameter, dispatch, is_neg;
};

const Torch& torch_objects() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> found;
  const auto find = [] {
    const py::module_ torch = py::module_::import("torch");
    const py::object tensor = torch.attr("Tensor");
    return Torch{tensor, torch.attr("nn").attr("Parameter"), tensor.attr("__torch_dispatch__"),
                 tensor.attr("is_neg")};
  };
  return found.call_once_and_store_result(find).get_stored();
}

}  // namespace

bool has_plain_type(py::handle object) {
  const Torch& torch = torch_objects();
  const py::handle type = py::type::handle_of(object);
  return type.is(torch.tensor) || type.is(torch.parameter) ||
         py::getattr(type, "__torch_dispatch__", py::none()).is(torch.dispatch);
}

bool is_negated(py::handle tensor) {
  const auto negated = py::reinterpret_steal<py::object>(
      PyObject_CallOneArg(torch_objects().is_neg.ptr(), tensor.ptr()));
  if (!negated) throw py::error_already_set();
  return negated.ptr() != Py_False;
}

py::object describe(py::handle tensor, dlpack::Tensor& out) {
  if (const dlpack::Exchange* table = exchange_table()) {
    if (table->describe(tensor.ptr(), &out) == 0) return py::reinterpret_borrow<py::object>(tensor);
  } else if (PyObject* made = PyObject_CallOneArg(to_dlpack().ptr(), tensor.ptr())) {
    auto capsule = py::reinterpret_steal<py::capsule>(made);
    out = *capsule.get_pointer<const dlpack::Tensor>();
    return std::move(capsule);
  }
  PyErr_Clear();
  return {};
}

// A view into a storage that was resized to nothing has its offset for an address. Asking for the
// storage is slow, so that is done only for an address that is low enough to be an offset.
bool is_freed(py::handle tensor, const dlpack::Tensor& t) {
  constexpr uintptr_t kMostOffset = uintptr_t(1) << 40;
  return !t.data || (uintptr_t(t.data) < kMostOffset &&
                     tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>() == 0);
}

}  // namespace basalt
