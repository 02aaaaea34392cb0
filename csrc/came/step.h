// A CAME step over many parameters. Making one takes all the memory that it needs and writes
// nothing, and running it cannot fail, so a step is never half taken.
#pragma once

#include <vector>

#include "job.h"
#include "schedule.h"

namespace basalt {

// Fills in a job's plan from its shape.
void plan(Job& job, bool factored);

// Steps whole parameters.
class Step {
 public:
  Step(std::vector<Job> jobs, int threads);

  void run();
  // The indices of the jobs that run() skipped as non-finite.
  std::vector<size_t> skipped() const;

 private:
  std::vector<Job> jobs_;
  Schedule schedule_;
  Pool<float> scratch_, sums_;
  Pool<double> norms_;
  std::vector<char> was_skipped_;
};

// Steps shards, one phase at a time. The caller owns each job's norm, and the other sums of
// a job that shares its matrices, and adds them up over the shards between the phases.
class ShardedStep {
 public:
  ShardedStep(std::vector<Job> jobs, int threads);

  // Gives a job the gradient, the options and the count of the next step, which `next` has.
  void renew(size_t index, const Job& next);
  void run(Phase phase);
  std::vector<size_t> skipped() const;

 private:
  std::vector<Job> jobs_;
  Schedule schedule_;
  Pool<float> scratch_;
  std::vector<std::vector<float>> sums_;
  std::vector<std::vector<double>> norms_;
};

}  // namespace basalt
