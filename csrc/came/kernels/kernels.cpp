// The kernels' entry points. This file is compiled once for each instruction set.
#include "dispatch.h"
#include "kernels/elements.h"
#include "kernels/filters.h"
#include "kernels/lines.h"
#include "kernels/matrix_norm.h"
#include "kernels/matrix_update.h"
#include "kernels/small_matrices.h"
#include "kernels/thin.h"

namespace basalt::BASALT_ISA {
namespace {

void publish_norm(const Job& job, Team team) {
  if (team.rank == 0) {
    const double norm = sum_in_double(job.norm_terms(), [&](int64_t at) { return job.norms[at]; });
    job.sums.norm[0] = float(norm);
    job.sums.norm[1] = float(norm * 0x1p-128);
  }
  team.barrier();
}

// Without gradients, momentum decays to a subnormal, stays there for good because of rounding, and
// slows every later step. Clearing such values now and then is cheaper than testing each new one.
void flush_momentum(const Job& job, Team team) {
  constexpr int64_t kPeriod = 64;
  if (job.steps_taken % kPeriod != kPeriod - 1 || job.exp_avg.dtype == DType::kInt8) return;
  with_type(job.exp_avg.dtype, [&](auto* type) {
    auto* m = as(type, job.exp_avg.at);
    for_vectors(team.share(job.size(), kLanes), [&](int64_t at, auto lanes) BASALT_LAMBDA {
      store(m + at, flush_subnormals(load(m + at, lanes)), lanes);
    });
  });
  team.barrier();
}

void run_matrix_phase(const Job& job, Phase phase, float* scratch, Team team) {
  const auto run = [&](Phase first, auto do_first, Phase second, auto do_second) {
    const bool runs_first = job.runs_in(first) == phase, runs_second = job.runs_in(second) == phase;
    if (!runs_first && !runs_second) return;
    for_matrices(job, scratch, team, [&](const Matrix& matrix) {
      if (runs_first) do_first(matrix);
      if (runs_first && runs_second) matrix.team.barrier();
      if (runs_second) do_second(matrix);
    });
  };
  if (phase <= Phase::kUpdateNorm) {
    const MatrixNorm norm(job);
    run(
        Phase::kGradientSums, [&](const Matrix& matrix) { norm.sum_gradient(matrix); },
        Phase::kUpdateNorm, [&](const Matrix& matrix) { norm.sum_update_squares(matrix); });
  } else {
    const MatrixUpdate update(job);
    run(
        Phase::kMomentum, [&](const Matrix& matrix) { update.update_momentum(matrix); },
        Phase::kParameter, [&](const Matrix& matrix) { update.update_parameter(matrix); });
  }
}

template <int kLines>
void run_thin_phase(const Job& job, Phase phase, float* scratch, Team team) {
  if (phase != job.runs_in(phase)) return;
  const ThinMatrices<kLines> thin(job);
  const MatrixShare share(job, scratch, team);
  if (phase == Phase::kUpdateNorm) {
    share.for_each([&](int64_t at) { thin.sum_update_squares(at, share.scratch(), share.team()); });
  } else {
    const double clip = clip_scale(job);
    share.for_each([&](int64_t at) { thin.update(at, clip, share.scratch(), share.team()); });
  }
}

template <class Records>
void run_chunk_phase(const Job& job, Phase phase, Team team) {
  if (phase == Phase::kUpdateNorm) sum_update_squares(job, Records(job), team);
  if (phase == Phase::kMomentum) update_chunks(job, Records(job), team);
}

void run_sweeps(const Job& job, Phase phase, float* scratch, Team team) {
  if (phase == Phase::kMomentum) flush_momentum(job, team);
  if (job.kind == Kind::kMatrix) {
    run_matrix_phase(job, phase, scratch, team);
  } else if (job.kind == Kind::kThin) {
    constexpr decltype(&run_thin_phase<1>) kByLines[kMaxThinRows] = {
        run_thin_phase<1>, run_thin_phase<2>, run_thin_phase<3>};
    kByLines[job.thin_lines() - 1](job, phase, scratch, team);
  } else if (job.kind == Kind::kVector) {
    run_chunk_phase<Elements>(job, phase, team);
  } else if (job.kind == Kind::kLines) {
    (job.rows == 1 ? run_chunk_phase<Lines<false>> : run_chunk_phase<Lines<true>>)(job, phase,
                                                                                   team);
  } else if (job.kind == Kind::kSmall) {
    with_row_octets<8>(int(job.cols), [&](auto octets) {
      run_chunk_phase<SmallMatrices<decltype(octets)>>(job, phase, team);
    });
  } else if (job.rows == 3 && job.cols == 3) {
    run_chunk_phase<Filters<3>>(job, phase, team);
  } else {
    run_chunk_phase<Filters<0>>(job, phase, team);
  }
  if (phase == Phase::kUpdateNorm) publish_norm(job, team);
}

// Runs the sweeps on contiguous copies of the channels-last tensors that need one.
void run_staged(const Job& job, Phase phase, float* scratch, Team team) {
  const bool moves_param = phase == job.runs_in(Phase::kParameter);
  Job staged = job;
  if (job.staged_grad) staged.grad.at = job.staged_grad, staged.grad_channels_last = false;
  if (job.staged_param) staged.param.at = job.staged_param, staged.param_channels_last = false;
  if (job.staged_grad && phase == Phase::kGradientSums) {
    copy_tensor<Copy::kToContiguous>(job, job.grad, job.staged_grad, team);
  }
  if (job.staged_param && moves_param) {
    copy_tensor<Copy::kToContiguous>(job, job.param, job.staged_param, team);
  }
  run_sweeps(staged, phase, scratch, team);
  if (job.staged_param && moves_param) {
    team.barrier();
    copy_tensor<Copy::kToChannelsLast>(job, job.param, job.staged_param, team);
  }
}

void run_phase(const Job& job, Phase phase, float* scratch, Team team) {
  if (phase > Phase::kUpdateNorm && job.skipped()) return;
  if (job.staged_grad || job.staged_param) return run_staged(job, phase, scratch, team);
  run_sweeps(job, phase, scratch, team);
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {run_part4, run_phase};

}  // namespace basalt::BASALT_ISA
