// Binds the CAME step: turns Python's tasks into jobs, all checked before any of them runs.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>

#include "bindings/view.h"
#include "huge_pages.h"
#include "step.h"

namespace py = pybind11;

namespace basalt {
namespace {

Options read_options(py::handle options) {
  const auto number = [&](const char* name) { return options.attr(name).cast<double>(); };
  const auto flag = [&](const char* name) { return options.attr(name).cast<bool>(); };
  return {number("lr"),
          number("weight_decay"),
          number("clip_threshold"),
          number("beta1"),
          number("beta2"),
          number("beta3"),
          number("grad_eps"),
          number("residual_eps"),
          flag("maximize"),
          flag("stochastic_rounding"),
          flag("skip_nonfinite")};
}

class JobReader {
 public:
  // Each task is a basalt_npu.optim._task.Task.
  std::vector<Job> read(const py::list& tasks, bool sharded) {
    std::vector<Job> jobs;
    jobs.reserve(tasks.size());
    for (py::handle item : tasks) {
      const auto task = item.cast<py::tuple>();
      if (task.size() != 6 || task[5].is_none() == sharded) {
        throw py::type_error("a task has six fields, and a shard exactly if the step is sharded");
      }
      if (!options_source_.is(task[3])) {
        options_source_ = task[3];
        options_ = read_options(options_source_);
        as_matrix_ = options_source_.attr("as_matrix").cast<bool>();
        const int bytes = options_source_.attr("momentum_dtype").attr("itemsize").cast<int>();
        momentum_dtype_ = bytes == 2 ? DType::kBFloat16 : DType::kFloat32;
      }
      jobs.push_back(read_job(task));
    }
    return jobs;
  }

 private:
  struct Key {
    explicit Key(const char* text) : name(text), object(text) {}
    const char* name;
    py::str object;
  };

  Job read_job(const py::tuple& task) {
    Job job{};
    job.options = options_;
    job.noise_key = task[4].cast<uint64_t>();
    const View param = views_.any(task[0], "the parameter", true);
    const bool factored = param.rank >= 2;
    job.batch = job.rows = job.cols = 1;
    const int first_col = factored ? (as_matrix_ ? 1 : param.rank - 1) : 0;
    for (int axis = 0; axis < param.rank; ++axis) {
      (axis >= first_col       ? job.cols
       : axis == first_col - 1 ? job.rows
                               : job.batch) *= param.shape[axis];
    }
    job.global_rows = job.rows, job.global_cols = job.cols, job.global_size = param.size;
    job.param = param.data;
    job.grad = views_.sized(task[1], "the gradient", false, param.size);
    read_state(job, task[2].cast<py::dict>(), factored);
    if (!task[5].is_none()) read_shard(job, task[5], factored);
    plan(job, factored);
    return job;
  }

  void read_state(Job& job, const py::dict& state, bool factored) {
    const auto floats = [&](const Key& key, int64_t size) {
      return views_.writable_floats(state[key.object], key.name, size);
    };
    job.steps_taken = state[step_.object].cast<int64_t>();
    job.exp_avg = views_.sized(state[exp_avg_.object], exp_avg_.name, true, job.size());
    if (job.exp_avg.dtype != momentum_dtype_) {
      throw py::type_error("exp_avg must have the dtype that momentum_dtype names, got " +
                           std::string(py::str(state[exp_avg_.object].attr("dtype"))));
    }
    if (!factored) {
      job.sq_col = floats(exp_avg_sq_, job.cols);
      return;
    }
    job.sq_row = floats(sq_row_, job.batch * job.rows);
    job.sq_col = floats(sq_col_, job.batch * job.cols);
    job.res_row = floats(res_row_, job.batch * job.rows);
    job.res_col = floats(res_col_, job.batch * job.cols);
  }

  void read_shard(Job& job, py::handle shard, bool factored) {
    const auto size = [&](const char* name) { return shard.attr(name).cast<int64_t>(); };
    job.global_size = size("global_size");
    if (factored) job.global_rows = size("global_rows"), job.global_cols = size("global_cols");
    if (job.global_rows < job.rows || job.global_cols < job.cols ||
        job.global_size < larger(job.size(), 1) ||
        (factored && (!job.global_rows || !job.global_cols))) {
      throw py::value_error("a shard must lie within a parameter that is not empty");
    }
    const auto sums = shard.attr("sums").cast<py::dict>();
    const auto floats = [&](const char* name, int64_t count) {
      return views_.writable_floats(sums[name], name, count);
    };
    job.sums.norm = floats("norm", 2);
    job.shares_matrices = factored && sums.contains("grad_rows");
    if (!job.shares_matrices) {
      if (job.rows != job.global_rows || job.cols != job.global_cols) {
        throw py::value_error("a shard with part of a matrix needs that matrix's sums");
      }
      return;
    }
    job.sums.grad_rows = floats("grad_rows", job.batch * job.rows);
    job.sums.grad_cols = floats("grad_cols", job.batch * job.cols);
    job.sums.grad_mean = floats("grad_mean", job.batch);
    job.sums.res_rows = floats("res_rows", job.batch * job.rows);
    job.sums.res_cols = floats("res_cols", job.batch * job.cols);
    job.sums.res_total = floats("res_total", job.batch);
    job.sums.res_row_total = floats("res_row_total", job.batch);
  }

  Views views_;
  py::object options_source_;
  Options options_{};
  bool as_matrix_ = false;
  DType momentum_dtype_{};
  const Key step_{"step"}, exp_avg_{"exp_avg"}, exp_avg_sq_{"exp_avg_sq"};
  const Key sq_row_{"exp_avg_sq_row"}, sq_col_{"exp_avg_sq_col"};
  const Key res_row_{"exp_avg_res_row"}, res_col_{"exp_avg_res_col"};
};

std::vector<size_t> step_tasks(const py::list& tasks, int threads) {
  JobReader reader;
  Step step(reader.read(tasks, false), threads);
  const py::gil_scoped_release release;
  step.run();
  return step.skipped();
}

class BoundShardedStep {
 public:
  explicit BoundShardedStep(const py::list& tasks) : jobs_(reader_.read(tasks, true)) {}

  // The phases come in their order, so that none reads what was never written.
  void advance(int threads) {
    if (done_ > int(Phase::kParameter)) throw py::value_error("the step has run all its phases");
    if (!step_) step_.emplace(jobs_, threads);
    const Phase phase = Phase(done_++);
    const py::gil_scoped_release release;
    step_->run(phase);
  }

  std::vector<size_t> skipped() const { return step_.value().skipped(); }

 private:
  JobReader reader_;
  std::vector<Job> jobs_;
  std::optional<ShardedStep> step_;
  int done_ = 0;
};

}  // namespace

void bind_optimizer(py::module_& module) {
  module.def("ask_for_huge_pages", [](py::handle tensor) {
    Views views;
    const View view = views.any(tensor, "tensor", true);
    ask_for_huge_pages(view.data.at, view.size * size_of(view.data.dtype));
  });
  module.def("step", step_tasks);
  py::class_<BoundShardedStep>(module, "ShardedStep")
      .def(py::init<const py::list&>())
      .def("advance", &BoundShardedStep::advance)
      .def("skipped", &BoundShardedStep::skipped);
}

}  // namespace basalt
