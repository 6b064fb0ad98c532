// A formula's registers, and how a pack of neighbours moves between one and an operand.
#pragma once
#include "common.cuh"

// A register. A narrow one is shorter than a wide one, and repeats.
template <class T, int N>
struct Repeating {
    T values[N];
    INLINE T& operator[](int i) { return values[i % N]; }
    INLINE const T& operator[](int i) const { return values[i % N]; }
};

template <int N>
using Values = Repeating<float, N>;

// An operand's stride along the innermost axis.
enum Stride { REPEATED, DENSE };

// Neighbours as they are stored, moved up to 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Words {
    u32 words[sizeof(T) * N / 4];

    INLINE float get(int i) const {
        if constexpr (sizeof(T) == 1) return words[i / 4] >> i % 4 * 8 & 255;
        return sizeof(T) == 4 ? __uint_as_float(words[i]) : from_bf16(words[i / 2] >> i % 2 * 16);
    }
    // The words start as zeros.
    INLINE void put(int i, float value) { words[i] = __float_as_uint(value); }
    INLINE void put(int i, bf16 value) { words[i / 2] |= u32(value) << i % 2 * 16; }
};

// An operand in memory. Indices travel as floats. If a pack is not ALIGNED, only its first `count` elements exist.
//
// A kernel chooses once, between two copies of its formula. A choice at each load would make loads wait for each other.
template <class T, Stride STRIDE>
struct Stored {
    template <int N, bool ALIGNED>
    INLINE Values<N> read(const void* address, Index offset, int count = N) const {
        const T* first = (const T*)address + offset;
        Values<N> values;
        if constexpr (N == 1 || STRIDE == REPEATED) {
            float value = widen(*first);
            UNROLLED(i, N) values[i] = value;
        } else if constexpr (ALIGNED) {
            Words<T, N> stored = *(const Words<T, N>*)first;
            UNROLLED(i, N) values[i] = stored.get(i);
        } else {
            UNROLLED(i, N) values[i] = widen(first[min(i, count - 1)]);
        }
        return values;
    }

    template <int N, bool ALIGNED>
    INLINE void write(void* address, Index offset, Values<N> values, int count = N) const {
        T* first = (T*)address + offset;
        if constexpr (N > 1 && ALIGNED) {
            Words<T, N> stored = {};
            UNROLLED(i, N) stored.put(i, narrow<T>(values[i]));
            *(Words<T, N>*)first = stored;
        } else {
            UNROLLED(i, N) if (i < count) first[i] = narrow<T>(values[i]);
        }
    }
};

// One axis of the path of pooling windows that do not overlap.
template <u32 INPUT, u32 OUTPUT, u32 SIZE, u32 STRIDE, u32 PADDING>
struct Pooled {
    static constexpr u32 PIXELS = INPUT, POSITIONS = OUTPUT, TAPS = SIZE;
    u32 position, tap;

    INLINE Pooled(u32 pixel) : position((pixel + PADDING) / STRIDE), tap((pixel + PADDING) % STRIDE) {}
    INLINE bool is_covered() const { return position < OUTPUT && tap < SIZE; }
};

// The gradient of max pooling, picked from that of its output, which is at the operand's address.
template <class T, u32 CHANNELS, class Down, class Across>
struct Unpooled {
    u64 winners;

    template <int N, bool ALIGNED>
    INLINE Values<N> read(const void* address, u32 offset) const {
        u32 pixel = offset / CHANNELS, line = pixel / Across::PIXELS;
        Down down(line % Down::PIXELS);
        Across across(pixel % Across::PIXELS);
        bool is_covered = down.is_covered() && across.is_covered();
        u32 site = (line / Down::PIXELS * Down::POSITIONS + down.position) * Across::POSITIONS + across.position;
        u32 at = is_covered ? site * CHANNELS + offset % CHANNELS : 0;
        u32 place = is_covered ? down.tap * Across::TAPS + across.tap : 256;
        Values<N> dy = Stored<T, DENSE>().template read<N, ALIGNED>(address, at);
        Pack<u8, N> places = pack_at<N>((u8*)winners + at);
        UNROLLED(i, N) dy[i] = places[i] == place ? dy[i] : 0;
        return dy;
    }
};

struct Control {
    u32 key[2];
    u32 first_sample;
    float share;
};

enum Distribution { AT_LEAST, UNIFORM, NORMAL };

// An operand that is drawn, from the same bits as `random_bits` gives.
template <Distribution DISTRIBUTION, Stride STRIDE>
struct Drawn {
    u64 stream, sample_len, threshold;

    static constexpr u64 GOLDEN = 0x9e3779b97f4a7c15;

    INLINE static u64 mix(u64 z) {
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        z = (z ^ z >> 27) * 0x94d049bb133111eb;
        return z ^ z >> 31;
    }

    INLINE float draw(u64 start, u64 counter) const {
        auto bits = [&](u64 counter) { return u32(mix(start + GOLDEN * counter) >> 32); };
        auto uniform = [&](u64 counter) { return float(bits(counter) >> 8) * (1.f / (1 << 24)); };
        if constexpr (DISTRIBUTION == AT_LEAST) return bits(counter) >= u32(threshold);
        else if constexpr (DISTRIBUTION == UNIFORM) return uniform(counter);
        else return sqrtf(-2 * logf(1 - uniform(2 * counter))) * cospif(2 * uniform(2 * counter + 1));
    }

    template <int N, bool>
    INLINE Values<N> read(const void* address, Index offset) const {
        const Control& control = *(const Control*)address;
        u64 start = mix((control.key[0] | u64(control.key[1]) << 32) + GOLDEN * (stream + 1));
        u64 first = control.first_sample * sample_len + offset;
        Values<N> values;
        UNROLLED(i, N) values[i] = draw(start, STRIDE == DENSE ? first + i : first);
        return values;
    }
};
