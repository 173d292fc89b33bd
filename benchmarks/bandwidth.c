// Prints the bytes a second at which all cores can read a buffer: bandwidth BYTES THREADS
//
// How a core reads fastest differs between processors, so several ways are tried, and the best one's median counts.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, MOST_STREAMS = 16, PASSES = 5 };

#ifdef __AVX512F__
typedef uint64_t Vector __attribute__((vector_size(64)));
#else
typedef uint64_t Vector __attribute__((vector_size(32)));
#endif
typedef struct {
    Vector parts[64 / sizeof(Vector)];
} Line;

static volatile uint64_t kept; // So that the compiler keeps the reads.

// A thread reads its share at `streams` places at once, and asks for each line `ahead` lines early.
static double read_all(const Line *buffer, size_t lines, int threads, int streams, int ahead) {
    size_t length = lines / threads / streams;
    double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        const Line *share = buffer + omp_get_thread_num() * streams * length;
        Vector sum = {0};
        for (size_t at = 0; at < length; at++)
            for (int stream = 0; stream < streams; stream++) {
                const Line *line = share + stream * length + at;
                if (ahead) __builtin_prefetch(line + ahead);
                for (size_t part = 0; part < sizeof(Line) / sizeof(Vector); part++) sum ^= line->parts[part];
            }
        for (size_t lane = 0; lane < sizeof(Vector) / sizeof(uint64_t); lane++) kept = sum[lane];
    }
    return threads * streams * length * sizeof(Line) / (omp_get_wtime() - began);
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int count, char **arguments) {
    if (count != 3) return fputs("usage: bandwidth BYTES THREADS\n", stderr), 2;
    size_t bytes = strtoull(arguments[1], NULL, 10), room = (bytes / HUGE_PAGE + 2) * HUGE_PAGE;
    int threads = atoi(arguments[2]);
    char *buffer = aligned_alloc(HUGE_PAGE, room);
    if (!buffer) return fprintf(stderr, "no memory for %zu bytes\n", bytes), 1;
    madvise(buffer, room, MADV_HUGEPAGE);
    // An unwritten page is the shared page of zeros. Each thread writes its share, which puts it on that thread's node.
#pragma omp parallel for num_threads(threads) schedule(static)
    for (size_t at = 0; at < room; at += HUGE_PAGE) memset(buffer + at, 1, HUGE_PAGE);

    double best = 0;
    for (int streams = 1; streams <= MOST_STREAMS; streams *= 2)
        for (int ahead = 0; ahead <= 32; ahead += 32) {
            double rates[PASSES];
            for (int pass = 0; pass < PASSES; pass++)
                rates[pass] = read_all((Line *)buffer, bytes / sizeof(Line), threads, streams, ahead);
            qsort(rates, PASSES, sizeof(double), ascending);
            if (rates[PASSES / 2] > best) best = rates[PASSES / 2];
        }
    printf("%.0f\n", best);
}
