/* The harness tells each call whether to read the clock, and then which version of each step to run. */
extern const int64_t *harness_choices;
#define TIMERS_RUN harness_choices[0]
