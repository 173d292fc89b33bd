// The parts of a softmax. Each caller stores the probabilities ("shares") in the layout that it needs.
#pragma once

#include "vectors.h"

// The largest of the first `visible` scores. It reads whole vectors, whatever the last one ends with.
static float top_score(const float *scores, int64_t visible) {
    floats tops[2] = {splat(-INFINITY), splat(-INFINITY)};
    int64_t token = 0;
    for (; token + 2 * LANES <= visible; token += 2 * LANES)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++)
            tops[half] = larger(load_floats(scores + token + half * LANES), tops[half]);
    for (; token < visible; token += LANES)
        tops[0] = larger(choose(first_lanes(visible - token), load_floats(scores + token), tops[0]), tops[0]);
    return max_lanes(larger(tops[0], tops[1]));
}

// Unnormalized probabilities. Those from `visible` on are zero. `scale` is not negative.
INLINE floats shares_of(const float *scores, int64_t visible, float scale, float top) {
    const floats shares = exp_negative((load_floats(scores) - top) * scale);
    return visible >= LANES ? shares : choose(first_lanes(visible), shares, splat(0));
}
