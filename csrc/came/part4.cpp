#include "part4.h"

#include "common/threads.h"
#include "dispatch.h"
#include "huge_pages.h"
#include "scratch.h"

namespace basalt {

void apply_came_part4(const Part4& call, int threads) {
  const int64_t size = call.rows * call.cols;
  if (call.param_out.at != call.param_in.at) {
    ask_for_huge_pages(call.param_out.at, size * size_of(call.param_out.dtype));
  }
  const Kernels& kernels = active_kernels();
  const Scratch<float> scratch(Part4Tables::floats(call.rows, call.cols));
  Threads(threads_for(size, threads)).run([&](Team team) {
    kernels.part4(call, scratch.get(), team);
  });
}

}  // namespace basalt
