// A block's jobs pass through stages of shared memory: LOADERS threads fill one while WORKERS multiply another. With
// WARPGROUPS those are different threads, and otherwise the same. crew.rs defines the constants.
//
// `run_jobs` takes three functions. `start(stage, job)` begins a job's loads, and `finish(stage, job)` completes them,
// once the thread's copies have come. `work(next)` is all that a worker does, and `next(use)` calls `use(stage)` on the
// next job. A loader may have several jobs under way if their loads are DIRECT: held in no register.
#pragma once
#include "common.cuh"
#include "mma.cuh"

using Unit = Pack<u32, 4>;

constexpr int FIRST_WORKER = WARPGROUPS ? LOADERS : 0, BLOCK = FIRST_WORKER + WORKERS;

INLINE int worker() { return threadIdx.x - FIRST_WORKER; }
INLINE void await_workers() { asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory"); }
INLINE void await_loaders() { asm volatile("bar.sync 2, %0;" ::"n"(LOADERS) : "memory"); }
INLINE u8* stage_of(u32 job) { return dynamic_shared() + job % STAGES * STAGE_BYTES; }

// How many of `count` items a block has, when `blocks` take them in turn.
INLINE u32 share_of(u32 count, u32 block, u32 blocks) { return (count - block + blocks - 1) / blocks; }

// COUNT pieces, which the loaders take in rounds. Each keeps to one place among every PERIOD pieces.
template <int COUNT, int PERIOD = 1>
struct Pieces {
    static constexpr int TAKERS = LOADERS / PERIOD * PERIOD, ROUNDS = (COUNT + TAKERS - 1) / TAKERS;

    INLINE static u32 place() { return threadIdx.x % PERIOD; }
    // The number of the PERIOD pieces that hold this thread's.
    INLINE static u32 run(int round) { return round * (TAKERS / PERIOD) + threadIdx.x / PERIOD; }
    INLINE static bool has(int round) {
        if (TAKERS < LOADERS && threadIdx.x >= TAKERS) return false;
        return (round + 1) * TAKERS <= COUNT || round * TAKERS + threadIdx.x < COUNT;
    }
};

#if WARPGROUPS
#include "warpgroup.cuh"

__shared__ Barrier filled[STAGES], emptied[STAGES];

// For `start`: copies COUNT neighbouring units to the head of a job's stage.
template <int COUNT>
INLINE void copy_units(u32 job, const Unit* from) {
    if (threadIdx.x == 0) filled[job % STAGES].copy(stage_of(job), from, COUNT * sizeof(Unit));
}

template <bool DIRECT, class Start, class Finish, class Work>
INLINE void run_jobs(u32 jobs, Start start, Finish finish, Work work) {
    constexpr int LAG = DIRECT ? (STAGES + 1) / 2 : 1;
    if (threadIdx.x < STAGES) filled[threadIdx.x].init(LOADERS), emptied[threadIdx.x].init(WORKERS / 32);
    publish_stores();
    __syncthreads();
    await_turn();
    if (threadIdx.x < LOADERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
#pragma unroll 1
        for (u32 job = 0; job < jobs + LAG; job++) {
            if (job >= LAG) {
                asm volatile("cp.async.wait_group %0;" ::"n"(LAG - 1) : "memory");
                finish(stage_of(job - LAG), job - LAG);
                filled[(job - LAG) % STAGES].arrive();
            }
            if (job < jobs) {
                if (job >= STAGES) emptied[job % STAGES].await(job / STAGES - 1);
                start(stage_of(job), job);
            }
            asm volatile("cp.async.commit_group;" ::: "memory");
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WORKER_REGISTERS));
        u32 job = 0;
        work([&](auto use) INLINED {
            filled[job % STAGES].await(job / STAGES);
            use(stage_of(job));
            if (threadIdx.x % 32 == 0) emptied[job % STAGES].arrive();
            job++;
        });
    }
}

#else

template <int COUNT>
INLINE void copy_units(u32 job, const Unit* from) {
    using Units = Pieces<COUNT>;
    UNROLLED(round, Units::ROUNDS) if (Units::has(round)) {
        copy_async<16>((Unit*)stage_of(job) + Units::run(round), from + Units::run(round), true);
    }
}

template <bool, class Start, class Finish, class Work>
INLINE void run_jobs(u32 jobs, Start start, Finish finish, Work work) {
    await_turn();
    u32 job = 0;
    start(stage_of(0), 0);
    work([&](auto use) INLINED {
        await_copies();
        finish(stage_of(job), job);
        __syncthreads();
        if (job + 1 < jobs) start(stage_of(job + 1), job + 1);
        use(stage_of(job++));
    });
}

#endif
