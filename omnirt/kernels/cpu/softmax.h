// The first half of a softmax. Its callers take the exponentials, each into the layout that it needs.
#pragma once

#include "vectors.h"

// Scales the first `visible` scores and returns the largest. The rest, up to `tokens`, become minus infinity
// whatever they held. `tokens` is a multiple of LANES.
static float scale_scores(float *scores, int64_t tokens, int64_t visible, float scale) {
    floats tops = splat(-INFINITY);
    for (int64_t token = 0; token < tokens; token += LANES) {
        floats score = load_floats(scores + token) * scale;
        if (token + LANES > visible) score = choose(first_lanes(visible - token), score, splat(-INFINITY));
        store_floats(scores + token, score);
        tops = choose(score > tops, score, tops);
    }
    return max_lanes(tops);
}
