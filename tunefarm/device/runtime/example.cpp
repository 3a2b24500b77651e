// Runs a bundle once on one input, and prints its boxes if it is a detector. With B as the bundle's folder:
//
//   g++ -std=c++11 -O2 $B/example.cpp -I$B -L$B -ltunefarm -Wl,-rpath,$(realpath $B) -o example
//   ./example $B input.bin outputs.bin
//
// input.bin holds the inputs' raw values, one after another, as numpy's tofile writes them; outputs.bin gets the
// outputs'. A Darknet model's input is float32 RGB from 0 to 1, a whole plane of each colour at a time.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "tunefarm.h"

static void fail(const char *subject, const char *message) {
    std::fprintf(stderr, "%s: %s\n", subject, message);
    std::exit(1);
}

static void check(tunefarm_status status) {
    if (status != TUNEFARM_OK) fail("error", tunefarm_error());
}

int main(int argc, char **argv) {
    if (argc != 4) fail("usage", "example BUNDLE INPUT.bin OUTPUTS.bin");
    tunefarm_bundle *bundle;
    check(tunefarm_load(argv[1], &bundle));

    std::ifstream source(argv[2], std::ios::binary);
    for (size_t i = 0; const tunefarm_port *input = tunefarm_input(bundle, i); i++) {
        std::vector<char> values(input->bytes);
        if (!source.read(values.data(), values.size())) fail(argv[2], "missing, or too short for the model's input");
        check(tunefarm_set_input(bundle, input->name, values.data(), values.size()));
    }
    if (source.peek() != EOF) fail(argv[2], "too long for the model's input");

    double elapsed_ms;
    check(tunefarm_run(bundle, &elapsed_ms));
    std::printf("ran in %.2f ms\n", elapsed_ms);

    std::ofstream sink(argv[3], std::ios::binary);
    for (size_t i = 0; const tunefarm_port *output = tunefarm_output(bundle, i); i++) {
        std::vector<char> values(output->bytes);
        check(tunefarm_get_output(bundle, output->name, values.data(), values.size()));
        if (!sink.write(values.data(), values.size()).flush()) fail(argv[3], "cannot be written");
    }

    const tunefarm_box *boxes;
    size_t count;
    if (tunefarm_boxes(bundle, 0.25f, 0.45f, &boxes, &count) == TUNEFARM_OK) {
        for (const tunefarm_box *box = boxes; box < boxes + count; box++)
            std::printf("class %d score %.3f box %.4f %.4f %.4f %.4f\n", box->class_id, box->score, box->x1, box->y1,
                        box->x2, box->y2);
    } else {
        std::printf("no boxes: %s\n", tunefarm_error());
    }
    tunefarm_free(bundle);
}
