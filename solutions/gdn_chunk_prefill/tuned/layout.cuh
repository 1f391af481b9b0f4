// The ring of stages in shared memory, and where things lie in it.
#pragma once

#include <type_traits>

#include "inverse.cuh"
#include "saved.cuh"

constexpr int THREADS = 512;

// SEGMENTS is INFERENCE for parts of a sequence. TRAINING is the forward pass that saves what the
// gradients need. BACKWARD takes the state's gradient from the last chunk to the first.
enum Pass { INFERENCE, SEGMENTS, TRAINING, BACKWARD };

// A scanner is a warpgroup with 64 of the state's 128 rows. A block has both scanners of a head,
// unless that would leave half the card idle. Then a cluster of two blocks has the head, and each
// solves every second chunk for both.
//
// BACKWARD keeps the solver's results in two parts, a high and a low one. That leaves no room for a
// second scanner, or for the fourth stage that a cluster needs, so its two blocks work apart.
template <Pass WHICH, int COUNT>
struct Plan {
    static constexpr Pass PASS = WHICH;
    static constexpr bool INFERS = PASS == INFERENCE || PASS == SEGMENTS;
    static constexpr int SCANNERS = COUNT;
    static constexpr int PARTS = PASS == BACKWARD ? 2 : 1;
    static constexpr int BLOCKS = 2 / SCANNERS;
    static constexpr int CLUSTER = PASS == BACKWARD ? 1 : BLOCKS;
    static constexpr int SOLVERS = 3 - SCANNERS;
    static constexpr int STAGES = CLUSTER == 1 ? 3 : 4;
    static constexpr int SCANNER_REGISTERS = SCANNERS == 2 ? 192 : 232;
    static constexpr int SOLVER_REGISTERS = SCANNERS == 2 ? 104 : 120;
    static constexpr int MOVER_REGISTERS = SCANNERS == 2 ? 24 : 40;
};

struct SolverScratch {
    uint4 below[6][32];  // of 4 × 4 blocks
    union { uint4 block[32]; Quarters quarters; } diagonal[4];
    float log_decay[CHUNK], beta[CHUNK];
};

template <class P>
struct Stage {
    struct { Tile k, q; } halves[2];   // q lies under k, so that one product takes both
    Tile v[P::SCANNERS], p[P::PARTS];  // the output replaces v
    union { Tile t[P::PARTS]; SolverScratch scratch; };

    INLINE Tiles k() const { return {&halves[0].k, 2}; }
    INLINE Tiles q() const { return {&halves[0].q, 2}; }
};

// What a scanner multiplies each token by.
struct ForwardFactors {
    float from_start[CHUNK];  // e^G
    float to_end[CHUNK];      // e^(G_last − G), and in TRAINING times beta
};
struct BackwardFactors {
    float of_output[CHUNK];  // SCALE e^G
    float of_error[CHUNK];   // −beta e^G
    float to_end[CHUNK];     // e^(G_last − G)
    float total_decay;       // e^G_last
};

template <class P>
struct Control : std::conditional_t<P::PASS == BACKWARD, BackwardFactors, ForwardFactors> {
    uint64_t loaded, solved, scanned;  // barriers, which each thread signals for itself
    uint64_t scanned_there;            // the other block is done with what this one sent
};

template <class P>
struct Shared {
    Stage<P> stages[P::STAGES];
    Control<P> controls[P::STAGES];
};

// In BACKWARD, `v` is the output's gradient and `initial_state` the final state's. `o` and `output`
// receive the errors' gradients, `final_state` the initial state's, and `states` each chunk's.
struct Arguments {
    CUtensorMap q, k, v, o;
    const float *g, *beta, *initial_state;
    const int* cu_seqlens;
    uint4* output;
    float* final_state;
    int heads, group;          // value heads, and how many of them share a key head
    int processors;            // only INFERENCE needs this
    const int* chunk_offsets;  // INFERENCE needs none of these three
    SavedState* states;
    SavedErrors* errors;
    float* carried;  // the rest is for SEGMENTS
    int segments, tokens;
    bool summarises;
};

struct Job {
    int sequence, head, first_half, begin, end, chunks;
    const float* initial_state;  // null for zeros, or for the identity if it `is_transition`
    float* final_state;          // null if it is not wanted
    int first_output = 0;        // the steps before it only carry the state
    bool is_transition = false;
};

// The chunk of the sequence that step c takes, and its first token.
template <class P>
INLINE int chunk_of(Job job, int c) { return P::PASS == BACKWARD ? job.chunks - 1 - c : c; }
template <class P>
INLINE int start_of(Job job, int c) { return job.begin + chunk_of<P>(job, c) * CHUNK; }

// The first step that this block solves, and whether it solves step c. In a cluster, that is the
// same for all steps of one stage.
template <class P>
INLINE int first_solved(Job job) { return P::CLUSTER > 1 ? job.first_half : 0; }
template <class P>
INLINE bool solves(Job job, int c) { return c % P::CLUSTER == first_solved<P>(job); }

// A step without output needs neither q nor P. Only clusters that infer have such steps.
template <class P>
INLINE bool has_output(Job job, int c) {
    return !P::INFERS || P::CLUSTER == 1 || c >= job.first_output;
}

INLINE uint4* block_at(SolverScratch& scratch, int i, int j) {
    return (i == j ? scratch.diagonal[i].block : scratch.below[i * (i - 1) / 2 + j]) + lane();
}
