#include "bindings/view.h"

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/numpy.h>

#include <string>

#include "bindings/tensor.h"

namespace py = pybind11;

namespace basalt {
namespace {

[[noreturn]] void refuse(const char* name, const std::string& why) {
  throw py::value_error(std::string(name) + " " + why);
}

[[noreturn]] void refuse_dtype(py::handle array, const char* name, const char* expected) {
  throw py::type_error(std::string(name) + " must be " + expected + ", got " +
                       std::string(py::str(array.attr("dtype"))));
}

float* as_floats(Data data, py::handle array, const char* name) {
  if (data.dtype != DType::kFloat32) refuse_dtype(array, name, "float32");
  return static_cast<float*>(data.at);
}

constexpr char kOurDtypes[] = "float32, float16 or bfloat16";

std::optional<DType> dtype_of(const dlpack::Tensor& t) {
  if (t.type_code == dlpack::kFloat && t.type_bits == 32) return DType::kFloat32;
  if (t.type_code == dlpack::kFloat && t.type_bits == 16) return DType::kFloat16;
  if (t.type_code == dlpack::kBFloat && t.type_bits == 16) return DType::kBFloat16;
  if (t.type_code == dlpack::kInt && t.type_bits == 8) return DType::kInt8;
  return {};
}

// Whether the elements lie without gaps, with axis_at(0) outermost and axis_at(rank - 1) innermost.
template <class AxisAt>
bool is_packed(const dlpack::Tensor& t, AxisAt axis_at) {
  int64_t size = 1;
  for (int place = t.ndim; place-- > 0;) {
    const int axis = axis_at(place);
    if (t.shape[axis] != 1 && t.strides[axis] != size) return false;
    size *= t.shape[axis];
  }
  return true;
}

Order order_of(const dlpack::Tensor& t, int64_t size) {
  if (!size || !t.strides || is_packed(t, [](int place) { return place; })) {
    return Order::kContiguous;
  }
  const auto channels_last = [&](int place) { return place == t.ndim - 1 ? 1 : place + !!place; };
  return t.ndim >= 3 && is_packed(t, channels_last) ? Order::kChannelsLast : Order::kOther;
}

py::handle numpy_bfloat16() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> type;
  const auto find = [] { return py::module_::import("ml_dtypes").attr("bfloat16"); };
  return type.call_once_and_store_result(find).get_stored();
}

View of_array(const py::array& array, const char* name, bool writable) {
  const py::dtype dtype = array.dtype();
  DType ours = DType::kBFloat16;
  if (dtype.kind() == 'f' && dtype.byteorder() == '=' &&
      (dtype.char_() == 'f' || dtype.char_() == 'e')) {
    ours = dtype.char_() == 'f' ? DType::kFloat32 : DType::kFloat16;
  } else if (!numpy_bfloat16().is(py::object(dtype.attr("type")))) {
    refuse_dtype(array, name, kOurDtypes);
  }
  if (!(array.flags() & py::array::c_style)) refuse(name, "must be contiguous");
  if (writable && !array.writeable()) refuse(name, "must be writable, got a read-only array");
  static_assert(sizeof(py::ssize_t) == sizeof(int64_t), "only 64-bit hosts are supported");
  return {{const_cast<void*>(array.data()), ours},
          int(array.ndim()),
          reinterpret_cast<const int64_t*>(array.shape()),
          array.size(),
          Order::kContiguous};
}

}  // namespace

std::optional<View> Views::of_tensor(py::handle tensor) {
  if (!has_plain_type(tensor) || is_negated(tensor)) return {};
  dlpack::Tensor t;
  py::object owner = describe(tensor, t);
  if (!owner) return {};
  const bool on_host = t.device_type == dlpack::kCpu || t.device_type == dlpack::kPinnedCuda ||
                       t.device_type == dlpack::kPinnedRocm;
  const std::optional<DType> dtype = dtype_of(t);
  int64_t size = 1;
  for (int axis = 0; axis < t.ndim; ++axis) size *= t.shape[axis];
  if (!on_host || !dtype || (size > 0 && is_freed(tensor, t))) return {};
  owners_.push_back(std::move(owner));
  return View{{static_cast<char*>(t.data) + t.byte_offset, *dtype},
              t.ndim,
              t.shape,
              size,
              order_of(t, size)};
}

View Views::any(py::handle array, const char* name, bool writable) {
  if (py::isinstance<py::array>(array)) {
    owners_.push_back(py::reinterpret_borrow<py::object>(array));
    return of_array(py::reinterpret_borrow<py::array>(array), name, writable);
  }
  const std::optional<View> view = of_tensor(array);
  if (!view || view->data.dtype == DType::kInt8) {
    if (!py::hasattr(array, "is_cpu")) refuse(name, "must be an array or a tensor");
    if (!array.attr("is_cpu").cast<bool>()) {
      refuse(name, "must be on the host, got " + std::string(py::str(array.attr("device"))));
    }
    const auto dtype = std::string(py::str(array.attr("dtype")));
    if (dtype != "torch.float32" && dtype != "torch.float16" && dtype != "torch.bfloat16") {
      refuse_dtype(array, name, kOurDtypes);
    }
    refuse(name, "has no memory that holds its values: its storage was freed, or it is lazy");
  }
  if (view->order != Order::kContiguous) refuse(name, "must be contiguous");
  return *view;
}

Data Views::sized(py::handle array, const char* name, bool writable, int64_t size) {
  const View view = any(array, name, writable);
  if (view.size != size) {
    refuse(name,
           "must have " + std::to_string(size) + " elements, got " + std::to_string(view.size));
  }
  return view.data;
}

const float* Views::unaligned_floats(py::handle array, const char* name, int64_t size) {
  return as_floats(sized(array, name, false, size), array, name);
}

}  // namespace basalt
