// Binds the CAME step. Making one reads its tasks and takes its memory; only running it writes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "bindings/job_reader.h"
#include "bindings/task_prefetch.h"
#include "huge_pages.h"
#include "step.h"

namespace py = pybind11;

namespace basalt {
namespace {

// Native is Step or ShardedStep. Its indices count only the tasks that were not declined.
template <class Native>
class BoundStep {
 public:
  BoundStep(const py::list& tasks, int threads) {
    std::vector<Job> jobs;
    jobs.reserve(tasks.size());
    for (py::handle task : tasks) {
      const size_t index = jobs.size() + declined_.size();
      prefetch_tasks_after(tasks, index);
      if (std::optional<Job> job = reader_.read(task)) {
        if (bool(job->sums.norm) != kSharded) {
          throw py::type_error("a task must have a shard exactly if the step is sharded");
        }
        jobs.push_back(*job);
      } else {
        declined_.push_back(index);
      }
    }
    if constexpr (kSharded) shared_ = shared_jobs(jobs, threads);
    step_.emplace(std::move(jobs), threads);
  }

  // Runs a whole step, or a sharded step's next phase. The phases come once each and in their
  // order, so that none reads what was never written.
  void run() {
    if (calls_ >= (kSharded ? std::size(kPhases) : 1)) throw py::value_error("the step has run");
    [[maybe_unused]] const Phase phase = kPhases[calls_++];
    const py::gil_scoped_release release;
    if constexpr (kSharded) {
      step_->run(phase);
    } else {
      step_->run();
    }
  }

  static void bind(py::module_& module, const char* name) {
    py::class_<BoundStep> bound(module, name);
    bound.def(py::init<const py::list&, int>())
        .def_readonly("declined", &BoundStep::declined_)
        .def("run", &BoundStep::run)
        .def("skipped", [](const BoundStep& self) { return self.step_->skipped(); });
    if constexpr (kSharded) bound.def_readonly("shared", &BoundStep::shared_);
  }

 private:
  static constexpr bool kSharded = std::is_same_v<Native, ShardedStep>;

  JobReader reader_;
  std::vector<size_t> declined_, shared_;
  std::optional<Native> step_;
  size_t calls_ = 0;
};

}  // namespace

void bind_optimizer(py::module_& module) {
  module.def("ask_for_huge_pages", [](py::handle tensor) {
    Views views;
    const std::optional<View> view = views.of_tensor(tensor);
    if (view && view->order == Order::kContiguous) {
      ask_for_huge_pages(view->data.at, view->size * size_of(view->data.dtype));
    }
  });
  BoundStep<Step>::bind(module, "Step");
  BoundStep<ShardedStep>::bind(module, "ShardedStep");
}

}  // namespace basalt
