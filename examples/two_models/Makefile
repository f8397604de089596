# To cross-compile: make TARGET=arm64 CC=aarch64-linux-gnu-gcc LDFLAGS=-static
TARGET = host
OUT = build/$(TARGET)
LIBRARIES = $(OUT)/libedges.a $(OUT)/libdirection.a

$(OUT)/two_models: main.c $(LIBRARIES)
	$(CC) $(CFLAGS) $(LDFLAGS) -I$(OUT) main.c $(OUT)/opkiln_pool.c $(LIBRARIES) -pthread -lm -o $@

$(OUT)/libedges.a: SHAPES = --shape image=1x1x32x32
$(OUT)/lib%.a: models/%.onnx
	opkiln build $< --target $(TARGET) --cc "$(CC)" $(SHAPES) -o $(OUT) --depfile $(OUT)/$*.d

# The depfiles add what Make cannot see: the files in which a model keeps its weights.
-include $(wildcard $(OUT)/*.d)
