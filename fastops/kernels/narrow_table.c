// The kernels of a narrow form (form.h) as one unit. The build compiles it once for each form, with
// FO_FORM_HEADER set as well as FO_ISA_HEADER, FO_REAL_BITS and FO_TABLE.
#pragma GCC diagnostic ignored "-Wunused-function" // the headers also serve kernels that are not here
#include "fastops/form.h"

#if IS_INT16
#include "winograd.c"
#else
#include "conv.c"
#include "gemm.c"
#if QUANTISED
#include "quantise.c"
#else
#include "conv_grad.c"
#include "round.c"
#endif
#endif

static const fo_kernel KERNELS[] = {
    RECORD_ENTRY(epilogue),
#if IS_INT16
    RECORD_ENTRY(tiling),
    ENTRY(round_points),
    ENTRY(winograd),
#else
    RECORD_ENTRY(conv_panels),
    RECORD_ENTRY(matrices),
    RECORD_ENTRY(scaling),
    RECORD_ENTRY(skipping),
    RECORD_ENTRY(tile_form),
    RECORD_ENTRY(window),
    ENTRY(conv),
    ENTRY(gemm),
#if QUANTISED
    RECORD_ENTRY(samples),
    ENTRY(quantise),
    ENTRY(quantise_filter),
    ENTRY(sample_ranges),
    ENTRY(take_rows),
#else
    ENTRY(conv_filter_grad),   ENTRY(round_pairs),
#endif
#endif
};

const fo_table FO_TABLE = TABLE_OF(KERNELS);
