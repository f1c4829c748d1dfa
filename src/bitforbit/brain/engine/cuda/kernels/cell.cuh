// One cell in registers, and its way through a window. models/stepping.py has its rows and its programs.
// FAULT, COLUMN and TRIAL are 0 where the model has no such row.

struct Ignore {
    template <class... Arguments> __device__ __forceinline__ void operator()(Arguments...) const {}
};

// A cell's noise for one window, as a byte for each step. See noise.py.
struct Noise {
    static constexpr int COUNTERS = (WINDOW + 2 * NOISE_STEPS - 2) / NOISE_STEPS, WORDS = (WINDOW + 3) / 4;
    unsigned words[2 * COUNTERS + 2] = {};

    __device__ __forceinline__ void draw(int id_low, int id_high, int trial, int now, const Constants& constants) {
        if (!TRIAL) return;
        const unsigned key[2] = {(unsigned)constants.key_low, (unsigned)constants.key_high};
        const unsigned first = (unsigned)now / NOISE_STEPS, skipped = (unsigned)now % NOISE_STEPS;
#pragma unroll
        for (int i = 0; i < COUNTERS; ++i)
            if (i * NOISE_STEPS < skipped + WINDOW)
                noise_bytes(id_low, id_high, trial, first + i, key, words[2 * i], words[2 * i + 1]);
        // Shifted to the window's start, each step's byte is at a place that the compiler knows.
#pragma unroll
        for (int i = 0; i <= WORDS; ++i) words[i] = skipped & 4 ? words[i + 1] : words[i];
#pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = settled(((Bits)words[i + 1] << 32 | words[i]) >> skipped % 4 * 8);
    }

    __device__ __forceinline__ Real operator[](int slot) const {
        float value;
        noise_value(words[slot / 4] >> slot % 4 * 8, value);
        return value;
    }
};

// A cell's current, which changes where a segment of the table ends.
struct Injection {
    Real current = 0;
    int segment = 0, change = -1;  // the slot on which the next segment begins

    __device__ __forceinline__ Injection(int column, int now, const Constants& constants) {
        if (COLUMN && column) segment = rank(constants.stops, constants.segments, (Int)now + 1), change = 0;
    }

    __device__ __forceinline__ Real at(int slot, int column, int now, const Constants& constants) {
        if (COLUMN && slot == change) {
            current = constants.currents[segment * constants.columns + column];
            change = (int)constants.stops[segment++] - now;
        }
        return current;
    }
};

// One cell's column of a state, whose rows are `row` apart.
struct Cell {
    Real x[N_VARIABLES + N_PARAMETERS], psp_v, psp_g, peak;
    int refractory_end, spikes, column, id_low, id_high, trial, fault = 0;
    Noise noise;

    __device__ __forceinline__ Cell(const Real* state, int row) {
        auto integer = [&](int index) { return *(const int*)&state[index * row]; };
#pragma unroll
        for (int i = 0; i < N_VARIABLES + N_PARAMETERS; ++i) x[i] = state[(VARIABLES + i) * row];
        psp_v = state[PSP_V * row], psp_g = state[PSP_G * row], peak = state[PEAK * row];
        refractory_end = integer(REFRACTORY_END), spikes = integer(SPIKES), column = integer(COLUMN);
        id_low = integer(ID_LOW), id_high = integer(ID_HIGH), trial = integer(TRIAL);
    }

    __device__ __forceinline__ void store(Real* state, int row) const {
#pragma unroll
        for (int i = 0; i < N_VARIABLES; ++i) state[(VARIABLES + i) * row] = x[i];
        state[PSP_V * row] = psp_v, state[PSP_G * row] = psp_g, state[PEAK * row] = peak;
        *(int*)&state[REFRACTORY_END * row] = refractory_end, *(int*)&state[SPIKES * row] = spikes;
        if (FAULT && fault && !*(int*)&state[FAULT * row]) *(int*)&state[FAULT * row] = fault;
    }

    // It precedes each `advance`. It needs no input, so it can fill the time for which that is awaited.
    __device__ __forceinline__ void draw_noise(int now, const Constants& constants) {
        noise = Noise();
        noise.draw(id_low, id_high, trial, now, constants);
    }

    // Returns a bit for each step on which it fired. If spikes have an efficacy, `send(slot, efficacy)` is called
    // for each. `trace(slot)` is called after each step. With DEFERRED the reset is applied once, after the window,
    // so the state is wrong between a spike and then.
    template <bool DEFERRED = FIRES_ONCE && DEFERS_RESET, class Send = Ignore, class Trace = Ignore>
    __device__ __forceinline__ unsigned advance(const int (&arriving)[WINDOW], unsigned events, int now, int steps,
                                                int refractory, const Constants& constants, Send send = {},
                                                Trace trace = {}) {
        if (NO_EVENTS) events = 0;
        Injection injection(column, now, constants);
        unsigned fired = 0, faults = 0, held_faults = 0;
        refractory_end -= now;  // Counted from the window's start, a step's time is a literal.
        auto step_once = [&](int slot) {
            const Real current = injection.at(slot, column, now, constants);
            if (DEFERRED) {
                subthreshold(x, refractory_end, events, faults, held_faults, arriving[slot], current, noise[slot],
                             slot, 1u << slot, constants.model, EACH_VARIABLE, events, faults, held_faults);
            } else {
                int efficacy;
                step(x, refractory_end, fired, faults, arriving[slot], current, noise[slot], events, slot, refractory,
                     1u << slot, constants.model, EACH_VARIABLE, refractory_end, fired, faults, efficacy);
                if (HAS_EFFICACY && fired >> slot) send(slot, efficacy);
            }
            trace(slot);
        };
        if (steps == WINDOW) {  // Without branches, one step's g overlaps the last one's v.
#pragma unroll
            for (int slot = 0; slot < WINDOW; ++slot) step_once(slot);
        } else {
#pragma unroll
            for (int slot = 0; slot < WINDOW - 1; ++slot)
                if (slot < steps) step_once(slot);
        }
        if (DEFERRED)
            apply_reset(x, refractory_end, events, faults, held_faults, 0, refractory, constants.model, EACH_VARIABLE,
                        refractory_end, fired, faults);
        refractory_end += now;
        if (FAULT && faults && !fault) fault = now + __ffs(faults);
        return fired;
    }

    __device__ __forceinline__ void track_psp(unsigned fired, const Constants& constants) {
        track(psp_v, psp_g, peak, spikes, fired, constants.bound, psp_v, psp_g, peak, spikes);
    }
};
