// Compiled once per instruction set, with GPUGRAPH_LEVEL naming it and GPUGRAPH_LANES giving its
// width. Everything but the table has internal linkage, and no library template is used, so no
// wide instruction can reach code that runs on a narrower processor.

#include "batch_norm.h"
#include "conv.h"
#include "depthwise.h"
#include "formula.h"
#include "outer.h"
#include "reduce.h"
#include "regions.h"
#include "thin.h"
#include "transposed.h"
#include "unpool.h"
#include "winograd.h"

#define TABLE(level) TABLE_OF(level)
#define TABLE_OF(level) level##_kernels
#define NAME(level) NAME_OF(level)
#define NAME_OF(level) #level

namespace gpugraph {

const Kernels TABLE(GPUGRAPH_LEVEL) = {
    .name = NAME(GPUGRAPH_LEVEL),
    .lanes = kLanes,
    .panel = kPanel,
    .conv = convolve,
    .winograd = winograd,
    .winograd_weights = winograd_weights,
    .depthwise = depthwise,
    .depthwise_grad = depthwise_grad,
    .thin_matmul = thin_matmul,
    .norms = &kNormKernels,
    .pool = pool,
    .formula = evaluate,
    .sum = sum,
    .add_rows = add_rows,
    .add_to = add_to,
    .repeat = repeat,
    .running_sums = running_sums,
    .extreme = extreme,
    .extreme_rows = extreme_rows,
    .search = search,
    .pool_pick = pool_pick,
    .first_above = first_above,
    .region_product = region_product,
    .weight_grad = weight_grad,
    .winograd_operands = winograd_operands,
    .winograd_sums = winograd_sums,
    .pool_grad = pool_grad,
    .transpose = transpose_squares,
};

}  // namespace gpugraph
