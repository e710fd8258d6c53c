// All kernels as one unit. The build compiles it once for each instruction set and dtype, with FO_ISA_HEADER,
// FO_REAL_BITS and FO_TABLE set, and the table is all that it exports.
#include "attention.c"
#include "batch_norm.c"
#include "conv.c"
#include "conv_grad.c"
#include "copy.c"
#include "depthwise.c"
#include "filter.c"
#include "fold.c"
#include "gemm.c"
#include "gemm_dot.c"
#include "group_norm.c"
#include "index.c"
#include "losses.c"
#include "map.c"
#include "optim.c"
#include "peak.c"
#include "pool.c"
#include "random.c"
#include "recurrent.c"
#include "reduce.c"
#include "resample.c"
#include "row_norm.c"
#include "sequences.c"
#include "softmax.c"
#include "winograd.c"

static const fo_kernel KERNELS[] = {
    {"operations", operation_names, 0, NULL},
    RECORD_ENTRY(attending),
    RECORD_ENTRY(middle_axis),
    RECORD_ENTRY(conv_panels),
    RECORD_ENTRY(spreading),
    RECORD_ENTRY(epilogue),
    RECORD_ENTRY(grouping),
    RECORD_ENTRY(guard),
    RECORD_ENTRY(labelled),
    RECORD_ENTRY(lookup),
    RECORD_ENTRY(matrices),
    RECORD_ENTRY(norm_pass),
    RECORD_ENTRY(norm_slabs),
    RECORD_ENTRY(normalising),
    RECORD_ENTRY(maxima),
    RECORD_ENTRY(pooling),
    RECORD_ENTRY(reduction),
    RECORD_ENTRY(scaling),
    RECORD_ENTRY(sequences),
    RECORD_ENTRY(tile_form),
    RECORD_ENTRY(unpooling),
    RECORD_ENTRY(updating),
    RECORD_ENTRY(window),
    RECORD_ENTRY(tiling),
    ENTRY(adam),
    ENTRY(adam_advance),
    ENTRY(attention),
    ENTRY(attention_dropout),
    ENTRY(attention_grad),
    ENTRY(average_pool),
    ENTRY(batch_norm),
    ENTRY(batch_norm_grad),
    ENTRY(batch_norm_grad_sums),
    ENTRY(batch_norm_moments),
    ENTRY(batch_norm_sums),
    ENTRY(check_indices),
    ENTRY(check_offsets),
    ENTRY(clip),
    ENTRY(combine),
    ENTRY(conv),
    ENTRY(conv_filter_grad),
    ENTRY(convert),
    ENTRY(copy),
    ENTRY(cross_entropy),
    ENTRY(depthwise),
    ENTRY(depthwise_filter_grad),
    ENTRY(distinct_rows),
    ENTRY(dropout),
    ENTRY(fma_peak),
    ENTRY(fold),
    ENTRY(from_integers),
    ENTRY(gemm),
    ENTRY(gemm_dot),
    ENTRY(group_norm),
    ENTRY(group_norm_grad),
    ENTRY(kd_loss),
    ENTRY(layer_norm),
    ENTRY(layer_norm_grad),
    ENTRY(lrn),
    ENTRY(map),
    ENTRY(max_pool),
    ENTRY(pack_filter),
    ENTRY(pool_grad),
    ENTRY(random_key),
    ENTRY(recurrence),
    ENTRY(recurrence_grad),
    ENTRY(reduce),
    ENTRY(reduce_integers),
    ENTRY(resample),
    ENTRY(scatter_add),
    ENTRY(sequence_places),
    ENTRY(sequence_pool),
    ENTRY(sgd),
    ENTRY(softmax),
    ENTRY(softmax_down),
    ENTRY(softmax_down_grad),
    ENTRY(softmax_grad),
    ENTRY(sum_in_double),
    ENTRY(sum_partials),
    ENTRY(sum_rows),
    ENTRY(take),
    ENTRY(to_integers),
    ENTRY(uniform),
    ENTRY(weigh_labels),
    ENTRY(winograd),
    ENTRY(winograd_filter),
    ENTRY(winograd_filter_grad),
};

const fo_table FO_TABLE = TABLE_OF(KERNELS);
