#include "step.h"

#include <utility>

#include "dispatch.h"

namespace basalt {
namespace {

// A block of rows has its own column sums, so it should be deep enough to make them cheap, and
// shallow enough for float32 to add them accurately and without overflow.
constexpr int64_t kMinBlockRows = 64, kMaxBlockRows = 1024, kMaxBlocks = 64;
constexpr int64_t kBlockElements = 1 << 14;

// What a chunk keeps between its loops should fit the first-level cache.
constexpr int64_t kChunkElements = 2304;
static_assert(kChunkElements <= kMaxSmallSize);

// A thin matrix has a cost of its own, which only a long one makes up for.
constexpr int64_t kMaxLineLength = 128, kMinThinLength = 96;
static_assert(kMaxLineLength <= kMaxChunkCols && kLineFloats * kMaxLineLength <= kMaxChunkSize);

constexpr int64_t kThinBlockLength = 1 << 13;
static_assert(kThinBlockLength % kScaleCols == 0);

// The answer must be the same for every shard, so it goes by the whole parameter's size.
Kind kind_of_matrices(const Job& job) {
  const int64_t size = job.rows * job.cols, side = larger(job.rows, job.cols);
  if (job.shares_matrices || size == 0) return Kind::kMatrix;
  if (size == side) return side <= kMaxLineLength ? Kind::kLines : Kind::kThin;
  if (job.rows <= kMaxThinRows && job.cols >= kMinThinLength) return Kind::kThin;
  if (job.cols >= kOctet && job.cols <= kMaxChunkCols && size <= kMaxSmallSize) return Kind::kSmall;
  const bool fills_lanes = job.global_size >= kLineFloats * size;
  if (side <= kOctet || (fills_lanes && side <= kMaxFilterSide && size <= kMaxFilterSize))
    return Kind::kFilters;
  return Kind::kMatrix;
}

int64_t scratch_floats(const Job& job, int threads) {
  if (!job.goes_by_matrix()) return 0;
  return job.matrix_scratch() * (job.splits_by_matrix(1) ? threads : 1) +
         job.thread_scratch() * threads;
}

// Lays out, from `memory` on, what lasts through the step and the caller does not own. Returns its
// size in floats.
int64_t place_sums(Job& job, float* memory) {
  int64_t used = 0;
  const auto take = [&](int64_t count) {
    const int64_t at = std::exchange(used, used + round_up(count, kLineFloats));
    return memory ? memory + at : nullptr;
  };
  Sums& sums = job.sums;
  if (!sums.norm) sums.norm = take(2);
  // Matrices that are whole channels are transposed chunk by chunk, and need no copy.
  if (job.goes_by_matrix() || job.positions != job.record_size()) {
    if (job.grad_channels_last) job.staged_grad = take(job.size());
    // The gradient's room is free again if the parameter has a phase of its own.
    const bool reuses = job.grad_channels_last && !job.pairs_phases();
    if (job.param_channels_last) job.staged_param = reuses ? job.staged_grad : take(job.size());
  }
  if (job.kind == Kind::kThin) {
    sums.grad_rows = take(job.batch * job.thin_lines());
    sums.grad_mean = take(job.batch), sums.res_row_total = take(job.batch);
  }
  if (job.kind != Kind::kMatrix) return used;
  job.scaled_col_sums = take(job.batch * job.cols);
  if (job.shares_matrices) return used;
  for (float** rows : {&sums.grad_rows, &sums.res_rows}) *rows = take(job.batch * job.rows);
  for (float** cols : {&sums.grad_cols, &sums.res_cols}) *cols = take(job.batch * job.cols);
  for (float** each : {&sums.grad_mean, &sums.res_total, &sums.res_row_total})
    *each = take(job.batch);
  return used;
}

// A small tensor would otherwise wait for each of its four short vectors in turn. This must be
// inlined: GCC takes a function that only prefetches to have no effect, and drops its calls.
BASALT_INLINE void prefetch_factors(const Job& job) {
  constexpr int64_t kMostFloats = 2048;
  if (job.kind != Kind::kMatrix) return;
  for (int64_t at = 0; at < smaller(job.rows, kMostFloats); at += kLineFloats) {
    __builtin_prefetch(job.sq_row + at), __builtin_prefetch(job.res_row + at);
  }
  for (int64_t at = 0; at < smaller(job.cols, kMostFloats); at += kLineFloats) {
    __builtin_prefetch(job.sq_col + at), __builtin_prefetch(job.res_col + at);
  }
}

int64_t sums_floats(Job job, int /*threads*/) { return place_sums(job, nullptr); }

template <class Predicate>
std::vector<size_t> indices_where(size_t count, Predicate predicate) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < count; ++index) {
    if (predicate(index)) indices.push_back(index);
  }
  return indices;
}

}  // namespace

void plan(Job& job, bool factored) {
  job.pitch = round_up(job.cols, kLineFloats);
  job.segments = 1;
  job.kind = factored ? kind_of_matrices(job) : Kind::kVector;
  if (!job.goes_by_matrix()) {
    const int64_t size = job.record_size(), grain = job.kind == Kind::kSmall ? 1 : kLineFloats;
    job.chunk_size = larger(kChunkElements / size / grain, 1) * grain;
    job.block_size = ceil_div(kBlockElements, job.chunk_size * size) * job.chunk_size;
    job.blocks = ceil_div(job.size() / size, job.block_size);
  } else if (job.kind == Kind::kThin) {
    job.block_size = kThinBlockLength;
    job.blocks = ceil_div(job.rows * job.cols / job.thin_lines(), job.block_size);
  } else {
    // A power of two divides evenly among the usual numbers of threads.
    const int64_t most = smaller(job.rows / kMinBlockRows, job.rows * job.cols / kBlockElements);
    int64_t blocks = 1;
    while (2 * blocks <= smaller(most, kMaxBlocks) || blocks * kMaxBlockRows < job.rows)
      blocks *= 2;
    job.block_size = round_up(ceil_div(larger(job.rows, 1), blocks), kOctet);
    job.blocks = ceil_div(job.rows, job.block_size);
    if (job.blocks == 1 && job.cols >= 2 * kSegmentCols)
      job.segments = ceil_div(job.cols, kSegmentCols);
  }
}

Step::Step(std::vector<Job> jobs, int threads)
    : jobs_(std::move(jobs)),
      schedule_(jobs_, threads),
      scratch_(schedule_, jobs_, scratch_floats),
      sums_(schedule_, jobs_, sums_floats),
      norms_(schedule_, jobs_, [](const Job& job, int) { return job.norm_terms(); }),
      was_skipped_(jobs_.size()) {}

void Step::run() {
  const Kernels& kernels = active_kernels();
  schedule_.run([&](size_t index, Team team, int slot, size_t next) {
    Job job = jobs_[index];
    if (job.size() == 0) return;
    if (next != Schedule::kUnknown) job.next_grad = jobs_[next].grad;
    prefetch_factors(job);
    place_sums(job, sums_.of(slot));
    job.norms = norms_.of(slot);
    for (Phase phase : kPhases) kernels.phase(job, phase, scratch_.of(slot), team);
    if (team.rank == 0) was_skipped_[index] = job.skipped();
  });
}

std::vector<size_t> Step::skipped() const {
  return indices_where(jobs_.size(), [&](size_t index) { return was_skipped_[index]; });
}

ShardedStep::ShardedStep(std::vector<Job> jobs, int threads)
    : jobs_(std::move(jobs)),
      schedule_(jobs_, threads),
      scratch_(schedule_, jobs_, scratch_floats) {
  for (Job& job : jobs_) {
    place_sums(job, sums_.emplace_back(size_t(sums_floats(job, 1))).data());
    job.norms = norms_.emplace_back(size_t(job.norm_terms())).data();
  }
}

void ShardedStep::renew(size_t index, const Job& next) {
  Job& job = jobs_[index];
  job.grad = next.grad, job.options = next.options, job.steps_taken = next.steps_taken;
}

void ShardedStep::run(Phase phase) {
  const Kernels& kernels = active_kernels();
  schedule_.run([&](size_t index, Team team, int slot, size_t) {
    kernels.phase(jobs_[index], phase, scratch_.of(slot), team);
  });
}

std::vector<size_t> ShardedStep::skipped() const {
  return indices_where(jobs_.size(), [&](size_t index) { return jobs_[index].skipped(); });
}

}  // namespace basalt
