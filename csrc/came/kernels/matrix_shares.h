// How a team divides a batch of matrices.
#pragma once

#include "job.h"

namespace basalt::BASALT_ISA {

// The matrices on which a thread works: some of them alone, or each of them with the whole team.
class MatrixShare {
 public:
  MatrixShare(const Job& job, float* all_scratch, Team whole_team)
      : whole_team_(whole_team),
        alone_(job.splits_by_matrix(whole_team.size)),
        matrices_(alone_ ? whole_team.share(job.batch) : Range{0, job.batch}),
        thread_scratch_(all_scratch + whole_team.rank * job.thread_scratch()),
        scratch_(all_scratch + whole_team.size * job.thread_scratch() +
                 (alone_ ? whole_team.rank * job.matrix_scratch() : 0)) {}

  int64_t first() const { return matrices_.begin; }
  Team team() const { return alone_ ? Team{} : whole_team_; }
  float* scratch() const { return scratch_; }
  float* thread_scratch() const { return thread_scratch_; }

  // Calls body(index) for each matrix, and returns when the whole team has done all of its own.
  template <class Body>
  void for_each(Body body) const {
    for (int64_t index = matrices_.begin; index < matrices_.end; ++index) {
      body(index);
      team().barrier();
    }
    if (alone_) whole_team_.barrier();
  }

 private:
  const Team whole_team_;
  const bool alone_;
  const Range matrices_;
  float *const thread_scratch_, *const scratch_;
};

}  // namespace basalt::BASALT_ISA
