// Turns Python's slots into jobs. It takes each layout as given, and holds the tensors to it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bindings/view.h"
#include "step.h"

namespace basalt {

class JobReader {
 public:
  // The slot is a basalt_npu.optim._slot.Slot. Its job has no gradient, options or count yet.
  Job read(pybind11::handle slot) {
    const Layout& layout = layout_of(slot.attr("layout"));
    const std::optional<View> param = shaped(slot.attr("param"), layout.shape, true);
    if (!param || param->data.dtype == DType::kInt8) refuse("weights");

    Job job{};
    job.batch = layout.batch, job.rows = layout.rows, job.cols = layout.cols;
    if (param->size != job.size()) throw pybind11::value_error("a layout must fit its shape");
    job.global_rows = job.rows, job.global_cols = job.cols, job.global_size = job.size();
    job.param = param->data;
    job.param_channels_last = param->order == Order::kChannelsLast;
    if (layout.shape.size() >= 3 && param->size) {
      if (!layout.factored) throw pybind11::value_error("a layout must fit its shape");
      job.channels = layout.shape[1];
      job.positions = param->size / layout.shape[0] / job.channels;
    }
    const pybind11::object settings = slot.attr("settings"), shard = slot.attr("shard");
    job.options.stochastic_rounding = settings.attr("stochastic_rounding").cast<bool>();
    job.options.skip_nonfinite = settings.attr("skips_nonfinite").cast<bool>();
    job.noise_key = slot.attr("noise_key").cast<uint64_t>();
    if (!read_state(job, slot.attr("state"), layout)) refuse("state");
    if (!shard.is_none()) read_shard(job, shard, layout.factored);
    plan(job, layout.factored);
    return job;
  }

 private:
  using Shape = std::vector<int64_t>;

  struct StateEntry {
    pybind11::object key;
    Shape shape;
    DType dtype;
  };

  struct Layout {
    pybind11::object source;  // held, so that no other layout can get its address
    Shape shape;
    bool factored;
    int64_t batch, rows, cols;
    std::vector<StateEntry> state;
  };

  [[noreturn]] static void refuse(const std::string& what) {
    throw pybind11::value_error("CAME: a parameter's " + what +
                                " must be plain tensors of its layout, in aligned host memory");
  }

  // Hundreds of slots share a few layouts, so each of those is read once.
  const Layout& layout_of(pybind11::object source) {
    const auto found = layouts_.find(source.ptr());
    if (found != layouts_.end()) return found->second;
    return layouts_.emplace(source.ptr(), read_layout(source)).first->second;
  }

  static Layout read_layout(pybind11::handle source) {
    const auto size = [&](const char* name) { return int64_t(source.attr(name).cast<size_t>()); };
    Layout layout{pybind11::reinterpret_borrow<pybind11::object>(source),
                  source.attr("shape").cast<Shape>(),
                  source.attr("factored").cast<bool>(),
                  size("batch"),
                  size("rows"),
                  size("cols"),
                  {}};
    for (pybind11::handle entry : source.attr("state")) {
      const int bytes = entry.attr("dtype").attr("itemsize").cast<int>();
      const DType dtype = bytes == 1   ? DType::kInt8
                          : bytes == 2 ? DType::kBFloat16
                                       : DType::kFloat32;
      layout.state.push_back({entry.attr("key"), entry.attr("shape").cast<Shape>(), dtype});
    }
    return layout;
  }

  std::optional<View> shaped(pybind11::handle tensor, const Shape& shape,
                             bool or_channels_last = false) {
    const std::optional<View> view = views_.of_tensor(tensor);
    const bool fits = view &&
                      (view->order == Order::kContiguous ||
                       (or_channels_last && view->order == Order::kChannelsLast)) &&
                      std::equal(shape.begin(), shape.end(), view->shape, view->shape + view->rank);
    return fits ? view : std::nullopt;
  }

  // Sets `out`, and says whether the view is `size` aligned floats.
  static bool take_floats(const std::optional<View>& view, int64_t size, float*& out) {
    if (!view || view->data.dtype != DType::kFloat32 || view->size != size) return false;
    out = static_cast<float*>(view->data.at);
    return uintptr_t(out) % alignof(float) == 0;
  }

  // A layout lists the momentum first, then the float32 tensors in the order in which they are
  // taken here.
  bool read_state(Job& job, pybind11::handle state, const Layout& layout) {
    if (!PyDict_Check(state.ptr())) return false;
    auto entry = layout.state.begin();
    const auto next = [&]() -> std::optional<View> {
      if (entry == layout.state.end()) return {};
      const StateEntry& wanted = *entry++;
      PyObject* tensor = PyDict_GetItem(state.ptr(), wanted.key.ptr());
      const std::optional<View> view = tensor ? shaped(tensor, wanted.shape) : std::nullopt;
      return view && view->data.dtype == wanted.dtype ? view : std::nullopt;
    };
    const std::optional<View> momentum = next();
    if (!momentum || momentum->size != job.size()) return false;
    job.exp_avg = momentum->data;
    const bool is_int8 = job.exp_avg.dtype == DType::kInt8;
    const int64_t rows = job.batch * job.rows, cols = job.batch * job.cols;
    if (!layout.factored) {
      return !is_int8 && job.size() == job.cols && take_floats(next(), job.cols, job.sq_col);
    }
    return take_floats(next(), rows, job.sq_row) && take_floats(next(), cols, job.sq_col) &&
           take_floats(next(), rows, job.res_row) && take_floats(next(), cols, job.res_col) &&
           (!is_int8 || take_floats(next(), rows * job.scales_per_row(), job.exp_avg_scale));
  }

  void read_shard(Job& job, pybind11::handle shard, bool factored) {
    const auto size = [&](const char* name) { return shard.attr(name).cast<int64_t>(); };
    job.global_size = size("global_size");
    if (factored) job.global_rows = size("global_rows"), job.global_cols = size("global_cols");
    if (job.global_rows < job.rows || job.global_cols < job.cols ||
        job.global_size < larger(job.size(), 1) ||
        (factored && (!job.global_rows || !job.global_cols))) {
      throw pybind11::value_error("a shard must lie within a parameter that is not empty");
    }
    if (job.exp_avg.dtype == DType::kInt8 && job.cols != job.global_cols) {
      throw pybind11::value_error("a shard with int8 momentum must hold whole rows");
    }
    const auto sums = shard.attr("sums").cast<pybind11::dict>();
    const auto take = [&](const char* name, int64_t count, float*& out) {
      const std::optional<View> view = shaped(sums[name], {count});
      if (!take_floats(view, count, out)) {
        throw pybind11::value_error(std::string("a shard's sums do not fit it: ") + name);
      }
    };
    take("norm", 2, job.sums.norm);
    job.shares_matrices = factored && sums.contains("grad_rows");
    if (!job.shares_matrices) {
      if (job.rows != job.global_rows || job.cols != job.global_cols) {
        throw pybind11::value_error("a shard with part of a matrix needs that matrix's sums");
      }
      return;
    }
    take("grad_rows", job.batch * job.rows, job.sums.grad_rows);
    take("grad_cols", job.batch * job.cols, job.sums.grad_cols);
    take("grad_mean", job.batch, job.sums.grad_mean);
    take("res_rows", job.batch * job.rows, job.sums.res_rows);
    take("res_cols", job.batch * job.cols, job.sums.res_cols);
    take("res_total", job.batch, job.sums.res_total);
    take("res_row_total", job.batch, job.sums.res_row_total);
  }

  Views views_;
  std::unordered_map<PyObject*, Layout> layouts_;
};

}  // namespace basalt
