// Prints a checksum of the results of many operator calls and optimizer steps, on the instruction
// set that its argument names. Inputs are made with integer arithmetic alone, so they are the same
// on every machine. The Python tests tie x86's results to the simulator and to float64.
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "common/host.h"
#include "step.h"

namespace {

using basalt::DType;

constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr int kThreads = 3;

enum class Values { kZero, kPositive, kSigned, kAnyBits };

std::mt19937 generator;

class Buffer {
 public:
  Buffer(int64_t count, DType dtype, Values values)
      : count_(count), dtype_(dtype), bytes_(size_t(count * size_of(dtype))) {
    for (int64_t at = 0; at < count && values != Values::kZero; ++at) {
      uint32_t bits = uint32_t(generator());
      // Ordinary values lie between 1/8 and 2.
      if (values != Values::kAnyBits) {
        bits = dtype == DType::kFloat16 ? (bits & 0x8fffffff) | 0x30000000
                                        : (bits & 0x81ffffff) | 0x3e000000;
      }
      if (values == Values::kPositive) bits &= 0x7fffffff;
      if (dtype != DType::kFloat32) bits >>= 16;
      std::memcpy(&bytes_[size_t(at * size_of(dtype))], &bits, size_t(size_of(dtype)));
    }
  }

  basalt::Data data() { return {bytes_.data(), dtype_}; }
  float* floats() { return reinterpret_cast<float*>(bytes_.data()); }

  // FNV-1a over the elements, with all NaNs alike.
  uint64_t hash(uint64_t sum) const {
    const uint32_t infinity = dtype_ == DType::kFloat16 ? 0x7c000000 : 0x7f800000;
    for (int64_t at = 0; at < count_; ++at) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes_[size_t(at * size_of(dtype_))], size_t(size_of(dtype_)));
      if (dtype_ != DType::kFloat32) bits <<= 16;
      sum = (sum ^ ((bits & 0x7fffffff) > infinity ? ~0u : bits)) * 0x100000001b3;
      sum ^= sum >> 32;
    }
    return sum;
  }

 private:
  int64_t count_;
  DType dtype_;
  std::vector<unsigned char> bytes_;
};

uint64_t run_operator(int64_t rows, int64_t cols, DType dtype, DType m_dtype, DType factor_dtype,
                      Values values) {
  const Values factors = values == Values::kAnyBits ? values : Values::kPositive;
  Buffer param(rows * cols, dtype, values), m(rows * cols, m_dtype, values);
  Buffer r(rows, factor_dtype, factors), c(cols, factor_dtype, factors);
  Buffer sum_u_r(rows, DType::kFloat32, factors), sum_u_c(cols, DType::kFloat32, factors);
  basalt::Part4 call;
  call.rows = call.global_rows = rows, call.cols = call.global_cols = cols;
  call.param_in = call.param_out = param.data(), call.m = m.data();
  call.r_in = call.r_out = r.data(), call.c_in = call.c_out = c.data();
  call.sum_u_r = sum_u_r.floats(), call.sum_u_c = sum_u_c.floats();
  call.weight_decay = 0.1f, call.lr = 0.03f, call.beta3 = 0.9f, call.sum_u_rc = 77;
  call.has_sum_r = values == Values::kAnyBits, call.sum_r = 5;
  apply_came_part4(call, kThreads);
  return param.hash(r.hash(c.hash(0)));
}

// A parameter of no rows stands for a vector. A channels-last one has `channels` of them.
struct Shape {
  int64_t batch, rows, cols, channels = 0, positions = 0;
};

uint64_t run_steps(Shape shape, DType dtype, DType momentum) {
  basalt::Job job{};
  const bool stochastic = momentum != DType::kFloat32;
  job.options = {1e-2, 0.1, 1, 0.9, 0.999, 0.9999, 1e-30, 1e-16, false, stochastic, false};
  job.batch = shape.batch, job.rows = job.global_rows = basalt::larger(shape.rows, 1);
  job.cols = job.global_cols = shape.cols, job.global_size = job.size();
  job.channels = shape.channels, job.positions = shape.positions;
  job.param_channels_last = job.grad_channels_last = shape.channels > 0;
  plan(job, shape.rows > 0);
  Buffer param(job.size(), dtype, Values::kSigned), exp_avg(job.size(), momentum, Values::kZero);
  Buffer scales(job.batch * job.rows * job.scales_per_row(), DType::kFloat32, Values::kZero);
  Buffer sq_row(job.batch * job.rows, DType::kFloat32, Values::kZero), res_row = sq_row;
  Buffer sq_col(job.batch * job.cols, DType::kFloat32, Values::kZero), res_col = sq_col;
  job.param = param.data(), job.exp_avg = exp_avg.data(), job.exp_avg_scale = scales.floats();
  job.sq_row = sq_row.floats(), job.sq_col = sq_col.floats();
  job.res_row = res_row.floats(), job.res_col = res_col.floats();
  for (Values gradient : {Values::kZero, Values::kSigned, Values::kSigned}) {
    Buffer grad(job.size(), dtype, gradient);
    job.grad = grad.data();
    basalt::Step({job}, kThreads).run();
    ++job.steps_taken;
  }
  uint64_t sum = 0;
  for (const Buffer* each : {&param, &exp_avg, &scales, &sq_row, &sq_col, &res_row, &res_col})
    sum = each->hash(sum);
  return sum;
}

void print(const char* what, std::initializer_list<int64_t> settings, uint64_t checksum) {
  std::printf("%s", what);
  for (int64_t setting : settings) std::printf(" %lld", static_cast<long long>(setting));
  std::printf(": %016llx\n", static_cast<unsigned long long>(checksum));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || !basalt::use_instruction_set(argv[1])) {
    std::fprintf(stderr, "usage: fingerprint INSTRUCTION_SET, one that this processor runs\n");
    return 2;
  }
  const int64_t matrices[][2] = {{1, 1},     {7, 33},  {333, 301}, {203, 8},
                                 {9000, 16}, {517, 3}, {11, 9001}};
  // clang-format off
  const Shape parameters[] = {
      // Vectors.
      {1, 0, 1}, {1, 0, 70001},
      // Blocks of rows, and segments of columns.
      {1, 530, 517}, {1, 768, 16}, {13, 130, 33}, {1, 5, 20001},
      // Narrow matrices.
      {1, 603, 8}, {3, 333, 3}, {1, 257, 31}, {1, 30, 5},
      // Thin matrices.
      {1, 2100, 1}, {1, 33001, 1}, {1, 1, 70001}, {3, 2, 16411}, {13, 3, 2051},
      // Lines.
      {101, 1, 1}, {50, 1, 31}, {3001, 1, 7}, {50, 11, 1}, {301, 3, 1}, {37, 128, 1},
      // One to a lane.
      {9001, 3, 3}, {29, 7, 7}, {19, 2, 4}, {21, 57, 7},
      // Small matrices.
      {1, 203, 8}, {41, 9, 9}, {17, 16, 16}, {301, 2, 17}, {9, 31, 31}, {18, 10, 40}, {3, 8, 511},
      // Channels-last.
      {7 * 37, 3, 3, 37, 9}, {5 * 21, 1, 7, 21, 7}, {3 * 11, 9, 9, 11, 81}, {1, 40, 19 * 6, 19, 6},
      {1, 2, 2801 * 6, 2801, 6}};
  // clang-format on
  for (DType dtype : kDTypes) {
    for (const auto& [rows, cols] : matrices) {
      for (int mixed = 0; mixed < (dtype == DType::kFloat32 ? 1 : 4); ++mixed) {
        const DType m = mixed & 1 ? DType::kFloat32 : dtype;
        const DType factors = mixed & 2 ? DType::kFloat32 : dtype;
        for (Values values : {Values::kSigned, Values::kAnyBits}) {
          print("operator", {int(dtype), rows, cols, mixed, int(values)},
                run_operator(rows, cols, dtype, m, factors, values));
        }
      }
    }
    for (const Shape& shape : parameters) {
      for (DType momentum : {DType::kFloat32, DType::kBFloat16, DType::kInt8}) {
        if (momentum == DType::kInt8 && shape.rows == 0) continue;
        print("optimizer", {int(dtype), shape.batch, shape.rows, shape.cols, int(momentum)},
              run_steps(shape, dtype, momentum));
      }
    }
  }
}
