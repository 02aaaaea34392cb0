// The signature of a plan: all that it has assumed about parameters, gradients and states.
//
// It judges nothing. It only says whether anything differs from what Python has checked, and it is
// native because comparing seven tensors a parameter in Python would take longer than a device's
// step. It holds no gradient and no state.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <unordered_map>
#include <vector>

#include "bindings/tensor.h"
#include "types.h"

namespace py = pybind11;

namespace basalt {
namespace {

using Integers = py::array_t<int64_t, py::array::c_style>;

// The address of a gradient that has no memory. It is aligned, and nothing is read from it.
constexpr int64_t kNoMemory = 256;

py::object interned(const char* text) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
}

// A list of facts, which is written once and then compared.
struct Facts {
  std::vector<int64_t> words;
  std::vector<py::object> objects;
  // Where the records lay that were read for them. The addresses are only ever prefetched.
  std::vector<uintptr_t> lines;

  // Training pushes those records out of the cache, and waiting for each in turn takes longer than
  // comparing them.
  void prefetch() const {
    for (uintptr_t line : lines) __builtin_prefetch(reinterpret_cast<const void*>(line));
    for (size_t at = 0; at < words.size(); at += kLineBytes / sizeof words[0]) {
      __builtin_prefetch(&words[at]);
    }
    asm volatile("");  // GCC drops the calls of a function that only prefetches
  }
};

struct Writer {
  Facts& facts;
  // Notes the cache line of an address, and some lines before and after it.
  void near(const void* address, int before, int after) {
    for (int line = -before; line <= after; ++line) {
      facts.lines.push_back(uintptr_t(address) + uintptr_t(line * kLineBytes));
    }
  }
  void word(int64_t value) { facts.words.push_back(value); }
  void object(py::handle value) {
    facts.objects.push_back(py::reinterpret_borrow<py::object>(value));
  }
};

struct Comparer {
  const Facts& facts;
  size_t words = 0, objects = 0;
  bool same = true;

  void near(const void*, int, int) {}
  void word(int64_t value) { same &= words < facts.words.size() && facts.words[words++] == value; }
  void object(py::handle value) {
    if (!same || objects == facts.objects.size()) return void(same = false);
    const int equal = PyObject_RichCompareBool(facts.objects[objects++].ptr(), value.ptr(), Py_EQ);
    if (equal < 0) throw py::error_already_set();
    same = equal;
  }
};

// The tensor that an engine reads or writes, and its address.
struct Memory {
  py::object tensor;
  int64_t address;
};

class Signature {
 public:
  // Tensors that DLPack cannot describe go to describers[their type], or else to
  // describers[None]. A describer returns a tuple of facts, after either an address or the tensor
  // that holds the values.
  Signature(py::dict describers, std::vector<py::str> state_keys)
      : describers_(std::move(describers)), state_keys_(std::move(state_keys)) {}

  // Adds the next parameter. If `state` is None, the plan cannot step it, so it must not have a
  // gradient. Otherwise its gradients must be like `gradient`, in the dtype of `dtype_of`.
  void add(py::object param, py::handle state, py::handle gradient, py::handle dtype_of) {
    Entry& entry = entries_.emplace_back();
    entry.param = std::move(param);
    const size_t index = entries_.size() - 1;
    entry.is_repeat = !positions_.emplace(entry.param.ptr(), index).second;
    if (state.is_none() || entry.is_repeat) return;
    if (!PyDict_Check(state.ptr())) throw py::type_error("a state must be a dict");
    entry.steps = count_of(state.ptr());
    Writer writer{entry.facts};
    py::list held;
    visit(entry, state.ptr(), gradient, dtype_of, writer, held);
  }

  // Returns None if anything differs. Otherwise it returns each parameter's gradient, their
  // addresses, and a list that keeps all weights and states alive.
  py::object read(const py::list& params, const py::dict& states) const {
    if (params.size() != entries_.size()) return py::none();
    const std::vector<py::object> found = find_states(states, entries_.size());
    py::list gradients(entries_.size()), held;
    Integers addresses(py::ssize_t(entries_.size()));
    int64_t* const address = addresses.mutable_data();
    for (size_t index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      if (index + 2 < entries_.size()) entries_[index + 2].facts.prefetch();
      if (PyList_GetItem(params.ptr(), py::ssize_t(index)) != entry.param.ptr()) return py::none();
      Memory memory{entry.is_repeat ? py::none() : py::getattr(entry.param, grad_key_), 0};
      if (!memory.tensor.is_none()) {
        const py::object state = state_of(index, states, found);
        if (!state || entry.steps < 0 || entry.steps == INT64_MAX ||
            count_of(state.ptr()) != entry.steps) {
          return py::none();
        }
        Comparer comparer{entry.facts};
        memory = visit(entry, state.ptr(), memory.tensor, py::none(), comparer, held);
        if (!comparer.same) return py::none();
        if (!memory.address) memory.address = kNoMemory;
      }
      address[index] = memory.address;
      PyList_SET_ITEM(gradients.ptr(), py::ssize_t(index), memory.tensor.release().ptr());
    }
    return py::make_tuple(gradients, addresses, held);
  }

  // Writes step counts into the states. A count that someone else has changed stays as it is.
  void set_steps(const py::dict& states, const Integers& indices, const Integers& steps) {
    if (indices.size() != steps.size()) throw py::value_error("each index must have a count");
    const std::vector<py::object> found = find_states(states, size_t(indices.size()));
    for (py::ssize_t at = 0; at < indices.size(); ++at) {
      const auto index = size_t(indices.data()[at]);
      Entry& entry = entries_.at(index);
      const int64_t count = steps.data()[at];
      if (count == entry.steps) continue;
      const py::object state = state_of(index, states, found);
      if (state && count_of(state.ptr()) == entry.steps) state[step_key_] = count;
      entry.steps = count;
    }
  }

 private:
  struct Entry {
    py::object param;
    bool is_repeat = false;  // Tied weights may be listed twice, but take one step.
    int64_t steps = -1;
    Facts facts;
  };

  template <class Sink>
  Memory visit(const Entry& entry, PyObject* state, py::handle gradient, py::handle dtype_of,
               Sink& sink, py::list& held) const {
    // Trainers mark the parameters that they have taken over with attributes.
    const py::object attributes = py::getattr(entry.param, attributes_key_);
    sink.word(PyObject_Length(attributes.ptr()));
    sink.near(attributes.ptr(), 0, 0), sink.near(state, 0, 0);
    sink.near(reinterpret_cast<PyDictObject*>(state)->ma_keys, 0, 3);
    const Memory weights = visit(entry.param, py::none(), true, sink);
    sink.word(weights.address);
    held.append(weights.tensor);
    for (const py::str& key : state_keys_) {
      PyObject* value = PyDict_GetItem(state, key.ptr());
      sink.word(intptr_t(value));  // A negated view would be another object, so none is looked for.
      if (!value) continue;
      const Memory memory =
          visit(py::reinterpret_borrow<py::object>(value), py::none(), false, sink);
      sink.word(memory.address);
      held.append(memory.tensor);
    }
    return visit(gradient, dtype_of, true, sink);
  }

  template <class Sink>
  Memory visit(py::handle tensor, py::handle dtype_of, bool may_be_negated, Sink& sink) const {
    dlpack::Tensor t, typed;
    const bool is_plain = has_plain_type(tensor) && !(may_be_negated && is_negated(tensor));
    const py::object owner = is_plain ? describe(tensor, t) : py::object();
    bool is_empty = false;
    for (int axis = 0; owner && axis < t.ndim; ++axis) is_empty |= !t.shape[axis];
    if (!owner || (!is_empty && is_freed(tensor, t))) return visit_other(tensor, dtype_of, sink);

    // The shape lies in the middle of torch's record of the tensor.
    sink.near(tensor.ptr(), 0, 1), sink.near(t.shape, 3, 2);
    if (dtype_of.is_none() || !describe(dtype_of, typed)) typed = t;
    sink.word(int64_t(t.ndim) << 32 | typed.type_code << 8 | typed.type_bits);
    sink.word(int64_t(t.device_type) << 32 | uint32_t(t.device_id));
    for (int axis = 0; axis < t.ndim; ++axis) {
      sink.word(t.shape[axis]);
      sink.word(t.strides && t.shape[axis] > 1 && !is_empty ? t.strides[axis] : 0);
    }
    return {py::reinterpret_borrow<py::object>(tensor), intptr_t(t.data) + int64_t(t.byte_offset)};
  }

  template <class Sink>
  Memory visit_other(py::handle tensor, py::handle dtype_of, Sink& sink) const {
    const py::handle type = py::type::handle_of(tensor);
    const py::handle key = describers_.contains(type) ? type : py::handle(Py_None);
    const py::tuple facts = describers_[key](tensor);
    sink.word(-int64_t(facts.size()));
    for (size_t at = 1; at < facts.size(); ++at) sink.object(facts[at]);
    const py::object first = facts[0];
    if (!PyLong_Check(first.ptr())) return visit(first, dtype_of, true, sink);
    return {py::reinterpret_borrow<py::object>(tensor), first.cast<int64_t>()};
  }

  // The state's count, or -1 if it has none that is a plain int.
  int64_t count_of(PyObject* state) const {
    PyObject* step = PyDict_GetItem(state, step_key_.ptr());
    int overflow;
    return step && PyLong_CheckExact(step) ? PyLong_AsLongLongAndOverflow(step, &overflow) : -1;
  }

  // Looking a tensor up calls its __hash__, which is a Python function. So where many are wanted,
  // this walks the dict once, and returns each entry's state or null. Otherwise it returns
  // nothing.
  std::vector<py::object> find_states(const py::dict& states, size_t wanted) const {
    if (wanted < 2 || wanted * 16 < states.size()) return {};
    std::vector<py::object> found(entries_.size());
    PyObject *key, *value;
    for (py::ssize_t at = 0; PyDict_Next(states.ptr(), &at, &key, &value);) {
      const auto position = positions_.find(key);
      if (position != positions_.end())
        found[position->second] = py::reinterpret_borrow<py::object>(value);
    }
    return found;
  }

  py::object state_of(size_t index, const py::dict& states,
                      const std::vector<py::object>& found) const {
    PyObject* state = found.empty() ? PyDict_GetItem(states.ptr(), entries_[index].param.ptr())
                                    : found[index].ptr();
    return py::reinterpret_borrow<py::object>(state && PyDict_Check(state) ? state : nullptr);
  }

  py::dict describers_;
  std::vector<py::str> state_keys_;
  py::object step_key_ = interned("step"), grad_key_ = interned("grad");
  py::object attributes_key_ = interned("__dict__");
  std::vector<Entry> entries_;
  std::unordered_map<PyObject*, size_t> positions_;
};

}  // namespace

void bind_signature(py::module_& module) {
  module.attr("NO_MEMORY") = kNoMemory;
  py::class_<Signature>(module, "Signature")
      .def(py::init<py::dict, std::vector<py::str>>())
      .def("add", &Signature::add)
      .def("read", &Signature::read)
      .def("set_steps", &Signature::set_steps);
}

}  // namespace basalt
