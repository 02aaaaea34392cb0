// Fetches the objects of the tasks that are about to be read.
//
// The sweeps of the last step have pushed them out of the cache. Reading a task follows a chain of
// pointers for each of its seven tensors, and for small tensors that wait is a large part of a
// step.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/job_reader.h"

namespace basalt {

// The address may be any number: a prefetch never faults.
inline void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  asm volatile("");  // GCC drops the calls of a function that only prefetches
}

inline void prefetch_object(PyObject* object) { prefetch_line(uintptr_t(object)); }

// Calls body(object) for a task's parameter, its gradient and each value of its state.
template <class Body>
void for_operands(PyObject* task, Body body) {
  if (!JobReader::is_task(task)) return;
  body(PyTuple_GET_ITEM(task, JobReader::kParam));
  body(PyTuple_GET_ITEM(task, JobReader::kGrad));
  PyObject *state = PyTuple_GET_ITEM(task, JobReader::kState), *value;
  for (Py_ssize_t at = 0; PyDict_Check(state) && PyDict_Next(state, &at, nullptr, &value);) {
    body(value);
  }
}

// A tensor object starts with a pointer to torch's own record of it. For any other object this
// asks for a useless address, which does no harm.
inline void prefetch_tensor_record(PyObject* object) {
  constexpr uintptr_t kRecordBytes = 4 * kLineBytes;
  uintptr_t record;
  if (size_t(Py_TYPE(object)->tp_basicsize) < sizeof(PyObject) + sizeof record) return;
  __builtin_memcpy(&record, object + 1, sizeof record);
  for (uintptr_t line = 0; line < kRecordBytes; line += kLineBytes) prefetch_line(record + line);
}

// To be called before task number `index` is read. Each link of the chain is a task further ahead.
inline void prefetch_tasks_after(const pybind11::list& tasks, size_t index) {
  const auto task = [&](size_t ahead) {
    return index + ahead < tasks.size() ? PyList_GET_ITEM(tasks.ptr(), index + ahead) : Py_None;
  };
  prefetch_object(task(4));
  if (JobReader::is_task(task(3))) prefetch_object(PyTuple_GET_ITEM(task(3), JobReader::kState));
  for_operands(task(2), prefetch_object);
  for_operands(task(1), prefetch_tensor_record);
}

}  // namespace basalt
