// Binds the CAME step: slots are read once, and each step brings gradients and numbers.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <optional>

#include "bindings/job_reader.h"
#include "huge_pages.h"
#include "step.h"

namespace py = pybind11;

namespace basalt {
namespace {

// One group's basalt_npu.optim._options.Numbers.
class GroupNumbers {
 public:
  explicit GroupNumbers(py::handle source) {
    const auto number = [&](const char* name) { return source.attr(name).cast<double>(); };
    plain_.lr = number("lr"), plain_.weight_decay = number("weight_decay");
    plain_.clip_threshold = number("clip_threshold");
    plain_.beta1 = number("beta1"), plain_.beta2 = number("beta2"), plain_.beta3 = number("beta3");
    plain_.grad_eps = number("grad_eps"), plain_.residual_eps = number("residual_eps");
    plain_.maximize = source.attr("maximize").cast<bool>();
    corrects_bias_ = source.attr("bias_correction").cast<bool>();
  }

  // Bias correction scales the rate. Weight decay keeps the plain one.
  void apply(Job& job) {
    Options options = plain_;
    options.stochastic_rounding = job.options.stochastic_rounding;
    options.skip_nonfinite = job.options.skip_nonfinite;
    if (corrects_bias_) {
      if (job.steps_taken != steps_) {  // Most of a group's parameters have the same count.
        steps_ = job.steps_taken;
        momentum_share_ = 1 - std::pow(plain_.beta1, double(steps_) + 1);
        root_of_instability_share_ = std::sqrt(1 - std::pow(plain_.beta3, double(steps_) + 1));
      }
      const double scale =
          (job.kind == Kind::kVector ? 1 : root_of_instability_share_) / momentum_share_;
      options.lr *= scale, options.weight_decay /= scale;
    }
    job.options = options;
  }

 private:
  Options plain_{};
  bool corrects_bias_;
  int64_t steps_ = -1;
  double momentum_share_ = 1, root_of_instability_share_ = 1;
};

// Native is Step or ShardedStep. It keeps the addresses of weights and state, not the tensors. The
// caller has a Signature vouch for those, and hold them, for the length of each step.
template <class Native>
class Program {
 public:
  Program(const py::sequence& slots, const std::vector<int64_t>& steps) : skips_(steps.size()) {
    if (slots.size() != steps.size()) throw py::value_error("each slot must have a count");
    JobReader reader;
    for (size_t index = 0; index < steps.size(); ++index) {
      const py::object slot = slots[index];
      Job& job = jobs_.emplace_back(reader.read(slot));
      if (bool(job.sums.norm) != kSharded) {
        throw py::type_error("a slot must have a shard exactly if the step is sharded");
      }
      if (kSharded) shards_.push_back(slot.attr("shard"));
      job.steps_taken = steps[index];
      groups_.push_back(slot.attr("group").cast<size_t>());
    }
  }

  void load(const py::sequence& gradients, const py::sequence& numbers, int threads) {
    if (gradients.size() != jobs_.size()) throw py::value_error("each slot must have a gradient");
    next_phase_ = kNotLoaded;
    std::vector<std::optional<GroupNumbers>> groups(numbers.size());
    std::vector<size_t> active;
    bool same_layouts = true;
    gradients_ = Views();
    for (size_t index = 0; index < jobs_.size(); ++index) {
      const py::object gradient = gradients[index];
      if (gradient.is_none()) continue;
      Job& job = jobs_[index];
      if (job.steps_taken < 0 || job.steps_taken == INT64_MAX) throw py::value_error("bad count");
      const bool was_channels_last = job.grad_channels_last;
      read_gradient(job, gradient);
      same_layouts &= job.grad_channels_last == was_channels_last;
      std::optional<GroupNumbers>& group = groups.at(groups_[index]);
      if (!group) group.emplace(numbers[groups_[index]]);
      group->apply(job);
      active.push_back(index);
    }
    if constexpr (kSharded) {
      if (step_ && same_layouts && active == active_ && threads == threads_) {
        for (size_t at = 0; at < active.size(); ++at) step_->renew(at, jobs_[active[at]]);
        next_phase_ = 0;
        return;
      }
    }
    std::vector<Job> jobs;
    jobs.reserve(active.size());
    for (size_t index : active) jobs.push_back(jobs_[index]);
    step_.emplace(std::move(jobs), threads);
    active_ = std::move(active), threads_ = threads, next_phase_ = 0;
  }

  // The phases come once each and in their order, so that none reads what was never written.
  void run(int first, int last) {
    if (next_phase_ == kNotLoaded || first != next_phase_ || last < first || last > kLastPhase ||
        (!kSharded && last != kLastPhase)) {
      throw py::value_error("a step must be loaded, and then run each of its phases once");
    }
    next_phase_ = kNotLoaded;
    {
      const py::gil_scoped_release release;
      if constexpr (kSharded) {
        for (int phase = first; phase <= last; ++phase) step_->run(kPhases[phase]);
      } else {
        step_->run();
      }
    }
    if (last != kLastPhase) {
      next_phase_ = last + 1;
      return;
    }
    for (size_t index : active_) ++jobs_[index].steps_taken;
    for (size_t at : step_->skipped()) --jobs_[active_[at]].steps_taken, ++skips_[active_[at]];
    gradients_ = Views();
    // Under step_during_backward each parameter has a program, and their scratch would add up.
    if (!kSharded) step_.reset();
  }

  py::tuple counts() const {
    py::array_t<int64_t> steps(py::ssize_t(jobs_.size()));
    int64_t* out = steps.mutable_data();
    for (const Job& job : jobs_) *out++ = job.steps_taken;
    return py::make_tuple(steps, py::array_t<int64_t>(py::ssize_t(skips_.size()), skips_.data()));
  }

  static void bind(py::module_& module, const char* name) {
    py::class_<Program>(module, name)
        .def(py::init<const py::sequence&, const std::vector<int64_t>&>())
        .def("load", &Program::load)
        .def("run", &Program::run)
        .def("counts", &Program::counts);
  }

 private:
  static constexpr bool kSharded = std::is_same_v<Native, ShardedStep>;
  static constexpr int kNotLoaded = -1, kLastPhase = int(Phase::kParameter);

  void read_gradient(Job& job, py::handle gradient) {
    const std::optional<View> view = gradients_.of_tensor(gradient);
    const bool channels_last = view && view->order == Order::kChannelsLast;
    if (!view || view->size != job.size() || view->data.dtype == DType::kInt8 ||
        view->order == Order::kOther || (channels_last && view->shape[1] != job.channels)) {
      throw py::value_error("a gradient must be a dense host tensor of its parameter's size");
    }
    job.grad = view->data, job.grad_channels_last = channels_last;
  }

  std::vector<Job> jobs_;
  std::vector<size_t> groups_, active_;
  std::vector<int64_t> skips_;
  std::vector<py::object> shards_;  // they own the sums
  Views gradients_;
  std::optional<Native> step_;
  int threads_ = 0, next_phase_ = kNotLoaded;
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
  Program<Step>::bind(module, "Step");
  Program<ShardedStep>::bind(module, "ShardedStep");
}

}  // namespace basalt
