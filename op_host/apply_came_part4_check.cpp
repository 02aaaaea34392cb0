#include "apply_came_part4_check.h"

#include <algorithm>

namespace came {
namespace {

using Shape = std::vector<int64_t>;

constexpr const char* NAMES[ARGUMENT_COUNT] = {
    "param_in", "m",        "r_in",  "c_in",         "weight_decay", "lr",    "beta3", "sum_u_r",
    "sum_u_c",  "sum_u_rc", "sum_r", "global_shape", "param_out",    "r_out", "c_out"};
constexpr const char* DTYPE_NAMES[] = {"float32", "float16", "bfloat16", "int64", "another dtype"};

// A copy's stride has 40 bits, and offsets in bytes must fit int64.
constexpr int64_t MAX_COLS = int64_t{1} << 38;
constexpr int64_t MAX_ELEMENTS = int64_t{1} << 60;

std::string Spell(Dtype dtype) { return DTYPE_NAMES[static_cast<size_t>(dtype)]; }

std::string Spell(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

// Keeps the first violation, which is the one that explains the others.
class Checker {
 public:
  explicit Checker(const Signature& tensors) : tensors_(tensors) {}

  const std::string& Violation() const { return violation_; }

  void RequireShape(size_t argument, bool holds, const char* demand) {
    if (Breaks(argument, holds)) {
      Record(argument, demand, "shape " + Spell(tensors_[argument].shape));
    }
  }

  void RequireShape(size_t argument, const Shape& shape, const char* meaning) {
    if (Breaks(argument, tensors_[argument].shape == shape)) {
      Record(argument, "have shape " + Spell(shape) + ", " + meaning,
             "shape " + Spell(tensors_[argument].shape));
    }
  }

  void RequireDtype(size_t argument, const std::vector<Dtype>& allowed) {
    const Dtype dtype = tensors_[argument].dtype;
    if (Breaks(argument, std::find(allowed.begin(), allowed.end(), dtype) != allowed.end())) {
      std::string choices;
      for (const Dtype choice : allowed) {
        choices += (choices.empty() ? "" : " or ") + Spell(choice);
      }
      Record(argument, "be " + choices, Spell(dtype));
    }
  }

 private:
  bool Breaks(size_t argument, bool holds) const {
    return !holds && tensors_[argument].present && violation_.empty();
  }

  void Record(size_t argument, const std::string& demand, const std::string& got) {
    violation_ = std::string(NAMES[argument]) + " must " + demand + ", got " + got;
  }

  const Signature& tensors_;
  std::string violation_;
};

void CheckShapes(Checker& check, const Signature& tensors) {
  const Shape& shape = tensors[PARAM_IN].shape;
  check.RequireShape(PARAM_IN, shape.size() == 2, "be 2-D");
  if (shape.size() != 2) {
    return;
  }
  const int64_t rows = shape[0];
  const int64_t cols = shape[1];
  check.RequireShape(PARAM_IN, rows >= 0 && cols >= 0, "have known sizes");
  check.RequireShape(PARAM_IN, cols <= 0 || (cols <= MAX_COLS && rows <= MAX_ELEMENTS / cols),
                     "have at most 2^38 columns and 2^60 elements");
  for (const Argument argument : {M, PARAM_OUT}) {
    check.RequireShape(argument, shape, "like param_in");
  }
  for (const Argument argument : {R_IN, SUM_U_R, R_OUT}) {
    check.RequireShape(argument, Shape{rows}, "one entry per row of param_in");
  }
  for (const Argument argument : {C_IN, SUM_U_C, C_OUT}) {
    check.RequireShape(argument, Shape{cols}, "one entry per column of param_in");
  }
  for (const Argument argument : {WEIGHT_DECAY, LR, BETA3, SUM_U_RC, SUM_R}) {
    const Shape& sizes = tensors[argument].shape;
    check.RequireShape(argument, sizes == Shape(sizes.size(), 1), "have one element");
  }
  check.RequireShape(GLOBAL_SHAPE, Shape{2}, "a pair (N, M)");
}

void CheckDtypes(Checker& check, const Signature& tensors) {
  check.RequireDtype(PARAM_IN, {Dtype::FLOAT32, Dtype::FLOAT16, Dtype::BFLOAT16});
  std::vector<Dtype> besideParam{tensors[PARAM_IN].dtype};
  if (besideParam[0] != Dtype::FLOAT32) {
    besideParam.push_back(Dtype::FLOAT32);
  }
  check.RequireDtype(M, besideParam);
  check.RequireDtype(R_IN, besideParam);
  check.RequireDtype(C_IN, {tensors[R_IN].dtype});
  for (const Argument argument : {WEIGHT_DECAY, LR, BETA3, SUM_U_R, SUM_U_C, SUM_U_RC, SUM_R}) {
    check.RequireDtype(argument, {Dtype::FLOAT32});
  }
  check.RequireDtype(GLOBAL_SHAPE, {Dtype::INT64});
  for (size_t output = 0; output < OUTPUT_SOURCES.size(); ++output) {
    check.RequireDtype(PARAM_OUT + output, {tensors[OUTPUT_SOURCES[output]].dtype});
  }
}

std::string FindViolationOfShapes(const Signature& tensors) {
  for (size_t argument = 0; argument < ARGUMENT_COUNT; ++argument) {
    if (!tensors[argument].present && !IsOptional(argument)) {
      return std::string(NAMES[argument]) + " is required, but absent";
    }
  }
  Checker check(tensors);
  CheckShapes(check, tensors);
  return check.Violation();
}

// CANN's older proto has sum_r before sum_u_r, sum_u_c and sum_u_rc, where ours has it after them.
bool FitsTheOlderOrder(Signature tensors) {
  std::rotate(tensors.begin() + SUM_U_R, tensors.begin() + SUM_U_C, tensors.begin() + GLOBAL_SHAPE);
  return FindViolationOfShapes(tensors).empty();
}

}  // namespace

std::string FindViolation(const Signature& tensors) {
  const std::string violation = FindViolationOfShapes(tensors);
  if (!violation.empty()) {
    return FitsTheOlderOrder(tensors)
               ? "the inputs are in the order of CANN's older proto, with sum_r at index 7. Here "
                 "indices 7 to 10 are sum_u_r, sum_u_c, sum_u_rc and sum_r"
               : violation;
  }
  Checker check(tensors);
  CheckDtypes(check, tensors);
  return check.Violation();
}

}  // namespace came
