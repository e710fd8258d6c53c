// The register tile of Arm's matrix instructions, which multiply two rows by two columns over two words.
//
// Each step rearranges its operands, at a cost of one instruction for each vector of B and each two rows of
// A. So tiles are narrow and tall.
#define TAKES_SQUARES 1

#undef TILE_ROWS_2
#undef TILE_ROWS_3
#undef TILE_ROWS_4
#define TILE_ROWS_2 12
#define TILE_ROWS_3 2
#define TILE_ROWS_4 2

INLINE vec vtwo_rows(const word *upper, const word *lower) {
    return vcombine_f32(vld1_f32(upper), vld1_f32(lower));
}

// Two steps of four columns become two columns of two steps, twice.
INLINE void vtwo_columns(vec *halves, vec first, vec second) {
    halves[0] = vzip1q_f32(first, second), halves[1] = vzip2q_f32(first, second);
}

// Two rows of four sums become two squares, and the other way round.
INLINE void vswap_halves(vec *upper, vec *lower) {
    const float64x2_t a = (float64x2_t)*upper, b = (float64x2_t)*lower;
    *upper = (vec)vzip1q_f64(a, b), *lower = (vec)vzip2q_f64(a, b);
}
