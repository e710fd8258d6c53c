// Partial and streaming accesses for targets that have no instruction for them.
INLINE vec vload_part(const real *p, dim n) {
    vec x = vset(0);
    FOR_UNROLLED (i, LANES - 1) {
        if (i < n) x[i] = p[i];
    }
    return x;
}

INLINE void vstore_part(real *p, vec x, dim n) {
    FOR_UNROLLED (i, LANES - 1) {
        if (i < n) p[i] = x[i];
    }
}

INLINE void vstream(real *p, vec x) { vstore(p, x); }
INLINE void vstream_done(void) {}
