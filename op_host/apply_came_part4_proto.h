// For programs that build GE graphs. The package holds the same proto, generated from the OpDef.
#ifndef APPLY_CAME_PART4_PROTO_H
#define APPLY_CAME_PART4_PROTO_H

#include "graph/operator_reg.h"

namespace ge {

// The last stage of a CAME step: updates the factors of the instability, and then the parameter.
//
// param_in and m are (rows, cols); r_in and sum_u_r are (rows); c_in and sum_u_c are (cols);
// global_shape is (2); the other inputs have one element. m has param_in's dtype or is float32, and
// so are r_in and c_in, together. Each output has the shape and the dtype of its input.
// Without sum_r, r_in is summed. Without global_shape, that of param_in is taken.
//
// CANN's headers guard their proto of this name with the same macro, so the header that a source
// file includes first defines the operator, and the other yields.
#ifndef OPS_PROTO_DEF_APPLYCAMEPART4
#define OPS_PROTO_DEF_APPLYCAMEPART4
REG_OP(ApplyCamePart4)
    .INPUT(param_in, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(m, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(r_in, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(c_in, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .INPUT(weight_decay, TensorType({DT_FLOAT}))
    .INPUT(lr, TensorType({DT_FLOAT}))
    .INPUT(beta3, TensorType({DT_FLOAT}))
    .INPUT(sum_u_r, TensorType({DT_FLOAT}))
    .INPUT(sum_u_c, TensorType({DT_FLOAT}))
    .INPUT(sum_u_rc, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(sum_r, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(global_shape, TensorType({DT_INT64}))
    .OUTPUT(param_out, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(r_out, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OUTPUT(c_out, TensorType({DT_FLOAT, DT_FLOAT16, DT_BF16}))
    .OP_END_FACTORY_REG(ApplyCamePart4)
#endif

}  // namespace ge

#endif  // APPLY_CAME_PART4_PROTO_H
