// The kernel's entry. CANN compiles it once for each dtype combination of the OpDef.

// No repeat of a strided call reads what an earlier one wrote, so the 950 needs no barriers there.
#define NO_OVERLAP_IN_MULTI_REPEAT

#include "apply_came_part4.h"

extern "C" __global__ __aicore__ void apply_came_part4(
    GM_ADDR param_in, GM_ADDR m, GM_ADDR r_in, GM_ADDR c_in, GM_ADDR weight_decay, GM_ADDR lr,
    GM_ADDR beta3, GM_ADDR sum_u_r, GM_ADDR sum_u_c, GM_ADDR sum_u_rc, GM_ADDR sum_r,
    GM_ADDR global_shape, GM_ADDR param_out, GM_ADDR r_out, GM_ADDR c_out, GM_ADDR workspace,
    GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(ApplyCamePart4TilingData);
  GET_TILING_DATA_WITH_STRUCT(ApplyCamePart4TilingData, tilingData, tiling);
  (void)workspace;
  if (tilingData.rows == 0 || tilingData.cols == 0) {
    return;
  }

  AscendC::TPipe pipe;
  const came::NoSaturation noSaturation;
  const came::Addresses at{param_in,  m,       r_in,    c_in,     weight_decay, lr,
                           beta3,     sum_u_r, sum_u_c, sum_u_rc, sum_r,        global_shape,
                           param_out, r_out,   c_out};
  came::ApplyCamePart4Kernel<DTYPE_PARAM_IN, DTYPE_M, DTYPE_R_IN> kernel;
  kernel.Init(pipe, at, tilingData);
  kernel.Process();
}
