// An expression that a kernel applies to an image as it loads it. feed.rs defines the macros; a kernel's argument
// starts with the `Feed`, which is empty without them.
#pragma once
#include "functions.cuh"

#ifdef FEED_CHANNELS
constexpr bool FED = true;

struct Feed {
    const float* vectors[FEED_INPUTS];
    u64 constants[FEED_CONSTANTS];

    // What the statements call on.
    template <int N>
    struct Channels {
        const Feed& feed;
        Index first;

        template <Stride STRIDE>
        INLINE Values<N> load(int input, Stored<float, STRIDE> stored) const {
            return stored.template read<N, true>(feed.vectors[input], STRIDE == DENSE ? first : 0);
        }
        template <class Source>
        INLINE Values<N> load(int, Source, Values<N> loaded) const { return loaded; }
    };

    // The function of N neighbouring channels of any pixel. What depends on the channel alone is worked out here.
    template <int N>
    INLINE auto feeder(Index first) const {
        constexpr int NARROW = N, WIDE = N;
        const Feed& a = *this;
        Channels<N> thread{a, first};
        FEED_CHANNELS
        return [=, &a](Values<N> term) INLINED { FEED_ELEMENTS };
    }
};

#else
constexpr bool FED = false;

struct Feed {
    template <int N>
    INLINE auto feeder(Index) const { return [](Values<N> loaded) INLINED { return loaded; }; }
};

#endif
