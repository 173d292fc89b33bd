// How the threads of one OpenMP region share a series of phases, each a set of independent tasks.
//
// A thread works through its own share of a phase, which keeps its reads sequential, and then takes from the others'.
// A phase ends when its tasks are finished, not when every thread has arrived: a thread that lost its core between
// tasks holds nobody up, and skips the phases that it missed.
#pragma once

#include <omp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "abi.h"

enum { MAX_THREADS = 256, SMALL_WORK = 1 << 17, CACHE_LINE = 64 };

// Longer than a task usually takes. A longer wait means that the task's thread has lost its core, and sleeping offers
// it this one.
static const double SPIN_SECONDS = 200e-6;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t value;
} Counter;

typedef struct {
    int threads;
    Counter finished;              // Tasks of all phases so far.
    Counter claimed[MAX_THREADS]; // For each share: phase << 32 | tasks taken in that phase.
} Team;

// One thread's progress through the phases.
typedef struct {
    Team *team;
    int thread;
    uint64_t phase, earlier_tasks;
    int64_t finished_tasks; // In this phase, by this thread.
    int emptied_shares;
} Member;

// `work` counts multiplications; a small job is over before a second thread could start on it.
static void form_team(Team *team, int64_t threads, int64_t work) {
    // libgomp ends the threads that a smaller team leaves out, so a team is one thread or all of them.
    team->threads = work < SMALL_WORK ? 1 : min_of(threads, MAX_THREADS);
    atomic_init(&team->finished.value, 0);
    for (int share = 0; share < team->threads; share++) atomic_init(&team->claimed[share].value, 0);
}

static Member join_team(Team *team) { return (Member){.team = team, .thread = omp_get_thread_num()}; }

INLINE int64_t share_start(const Team *team, int share, int64_t tasks) { return tasks * share / team->threads; }

static bool claim_from(Member *me, int share, int64_t tasks, int64_t *task) {
    int64_t start = share_start(me->team, share, tasks), end = share_start(me->team, share + 1, tasks);
    _Atomic uint64_t *claimed = &me->team->claimed[share].value;
    uint64_t untouched = me->phase << 32, seen = atomic_load_explicit(claimed, memory_order_relaxed), next;
    do {
        next = seen < untouched ? untouched : seen;
        if (next - untouched >= (uint64_t)(end - start)) return false;
    } while (!atomic_compare_exchange_weak(claimed, &seen, next + 1));
    *task = start + (next - untouched);
    return true;
}

static void await_tasks(Team *team, uint64_t tasks) {
    double deadline = 0;
    for (unsigned spins = 1; atomic_load_explicit(&team->finished.value, memory_order_acquire) < tasks; spins++) {
        __builtin_ia32_pause();
        if (spins % 64) continue;
        double now = omp_get_wtime();
        if (!deadline) deadline = now + SPIN_SECONDS;
        if (now > deadline) nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
}

// Claims a task of the current phase. With none left, waits for the phase to end and returns false.
static bool next_task(Member *me, int64_t tasks, int64_t *task) {
    Team *team = me->team;
    for (; me->emptied_shares < team->threads; me->emptied_shares++) {
        if (claim_from(me, (me->thread + me->emptied_shares) % team->threads, tasks, task)) {
            me->finished_tasks++;
            return true;
        }
    }
    if (me->finished_tasks) atomic_fetch_add(&team->finished.value, me->finished_tasks);
    me->earlier_tasks += tasks;
    await_tasks(team, me->earlier_tasks);
    me->phase++;
    me->finished_tasks = me->emptied_shares = 0;
    return false;
}

// One phase. Every member runs the same phases with the same counts, and none may leave the loop early.
#define FOR_TASKS(me, task, tasks) for (int64_t task, task##_count = (tasks); next_task(me, task##_count, &task);)
