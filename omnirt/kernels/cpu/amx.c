// The kernels for AMX. A matmul there is bound by memory bandwidth, so the weights are stored compressed.

#define CHUNK 32      // Inputs of a row that lie side by side: one row of a register.
#define TILE_ROWS 32  // With both panels: 4 registers of sums, 2 of weights and 2 of activations.
#define BAND_GROUPS 8 // The tiles of a task: few enough rows to stay in cache from one strip to the next.

#include "avx512.h"

#include "compact_strips.h"

#include "kernels.h"
