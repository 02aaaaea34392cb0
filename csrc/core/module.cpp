// Python bindings: arrays become views, the GIL is released, and results become arrays.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <memory>

#include "common/extension.h"
#include "forest.h"
#include "kernels.h"

namespace py = pybind11;

namespace basalt::core {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Doubles = Array<double>;
using Ints = Array<std::int32_t>;
using Indices = Array<Index>;

template <class T>
const T* aligned_data(const Array<T>& array) {
  const void* data = static_cast<const py::array&>(array).data();
  require(array.size() == 0 || reinterpret_cast<std::uintptr_t>(data) % alignof(T) == 0,
          "expected an aligned array");
  return static_cast<const T*>(data);
}

template <class T>
Span<T> span(const Array<T>& array) {
  require(array.ndim() == 1, "expected an array of one axis");
  return {aligned_data(array), array.shape(0)};
}

template <class T>
Table<T> table(const Array<T>& array) {
  require(array.ndim() == 2 && array.size() > 0, "expected a matrix that is not empty");
  return {aligned_data(array), array.shape(0), array.shape(1)};
}

// A flat array that takes over the vector's memory.
template <class T>
Array<T> adopt(std::vector<T>&& values) {
  auto owned = std::make_unique<std::vector<T>>(std::move(values));
  const py::capsule owner(owned.get(), [](void* p) { delete static_cast<std::vector<T>*>(p); });
  const std::vector<T>& kept = *owned.release();
  return Array<T>(static_cast<py::ssize_t>(kept.size()), kept.data(), owner);
}

// The arguments are evaluated before the call, and so still under the GIL.
template <class Kernel, class... Arguments>
auto without_gil(Kernel kernel, const Arguments&... arguments) {
  const py::gil_scoped_release released;
  return std::invoke(kernel, arguments...);
}

// Lets Ctrl-C end a long fit. It looks only now and then, since taking the GIL can mean waiting.
std::function<void()> signal_poll() {
  using Clock = std::chrono::steady_clock;
  return [last = Clock::now()]() mutable {
    if (Clock::now() - last < std::chrono::milliseconds(100)) return;
    const py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    last = Clock::now();
  };
}

void bind_fits(py::module_& m) {
  m.def("kmeans_assign", [](const Doubles& x, const Doubles& centers, int threads) {
    Assignment rows = without_gil(kmeans_assign, table(x), table(centers), threads);
    return py::make_tuple(adopt(std::move(rows.labels)), adopt(std::move(rows.distances)));
  });
  m.def("kmeans_seed", [](const Doubles& x, Index clusters, std::uint64_t seed, int threads) {
    return adopt(without_gil(kmeans_seed, table(x), clusters, seed, threads, signal_poll()));
  });
  m.def("kmeans_lloyd", [](const Doubles& x, const Doubles& start, Index max_iterations,
                           double tolerance, int threads) {
    Clustering fit = without_gil(kmeans_lloyd, table(x), table(start), max_iterations, tolerance,
                                 threads, signal_poll());
    return py::make_tuple(adopt(std::move(fit.centers)), fit.inertia, fit.iterations);
  });
  m.def("ridge_fit",
        [](const Doubles& x, const Doubles& y, double alpha, bool fit_intercept, int threads) {
          return adopt(without_gil(ridge_fit, table(x), span(y), alpha, fit_intercept, threads));
        });
  m.def("class_moments", [](const Doubles& x, const Ints& labels, Index classes, int threads) {
    Moments found = without_gil(class_moments, table(x), span(labels), classes, threads);
    return py::make_tuple(adopt(std::move(found.means)), adopt(std::move(found.variances)),
                          adopt(std::move(found.counts)));
  });
}

void bind_trees(py::module_& m) {
  m.def("bin_features", [](const Doubles& x, Index max_bins, bool split_ties, int threads) {
    Binning binning = without_gil(bin_features, table(x), max_bins, split_ties, threads);
    py::list thresholds;
    for (auto& column : binning.thresholds) thresholds.append(adopt(std::move(column)));
    return py::make_tuple(adopt(std::move(binning.bins)), thresholds);
  });
  m.def("histogram",
        [](const Array<std::uint8_t>& bins, const Doubles& gradients, const Doubles& hessians,
           const Indices& samples, const Indices& features, Index max_bins, int threads) {
          return adopt(without_gil(histogram, table(bins), span(gradients), span(hessians),
                                   span(samples), span(features), max_bins, threads));
        });
  py::class_<Forest>(m, "Forest")
      .def(py::init([](const Ints& feature, const Doubles& threshold, const Ints& left,
                       const Ints& right, const Doubles& value, const Indices& offsets) {
        return Forest(
            {span(feature), span(threshold), span(left), span(right), span(value), span(offsets)});
      }))
      .def("columns", &Forest::columns)
      .def("values", [](const Forest& self) { return adopt(std::vector<double>(self.values())); })
      .def(
          "predict",
          [](const Forest& self, const Doubles& x, const Doubles& base, double scale, int threads) {
            return adopt(without_gil(&Forest::predict, self, table(x), span(base), scale, threads));
          })
      .def("vote", [](const Forest& self, const Doubles& x, const Ints& node_classes, Index classes,
                      int threads) {
        return adopt(
            without_gil(&Forest::vote, self, table(x), span(node_classes), classes, threads));
      });
}

}  // namespace
}  // namespace basalt::core

PYBIND11_MODULE(_native, m) {
  using namespace basalt::core;
  basalt::import_host_settings();
  m.attr("VERSION") = 1;
  m.def("lanes", [] { return loops().lanes; });
  bind_fits(m);
  bind_trees(m);
}
