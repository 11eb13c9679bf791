/*
 * ycsb DIR PHASE RECORDS OPERATIONS
 *
 * Runs one phase on the LevelDB in DIR: load, a mix from a to f, or check. A value is made from its
 * record's number and a version, which it starts with, so that every read can be checked.
 */
#include <err.h>
#include <inttypes.h>
#include <leveldb/c.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KEY_BYTES 16
#define VALUE_WORDS 125
#define LONGEST_SCAN 100
#define ZIPF_EXPONENT 0.99

struct key {
	char text[KEY_BYTES + 1];
};

/* Percentages. What they leave is reads. */
struct mix {
	const char *name;
	unsigned int updates, inserts, scans, read_updates;
	bool favours_latest;
};

static const struct mix mixes[] = {
	{ "a", .updates = 50 },
	{ "b", .updates = 5 },
	{ "c", .updates = 0 },
	{ "d", .inserts = 5, .favours_latest = true },
	{ "e", .inserts = 5, .scans = 95 },
	{ "f", .read_updates = 50 },
};

static leveldb_t *db;
static leveldb_readoptions_t *reading;
static leveldb_writeoptions_t *writing;
static char *failure;

static void check(const char *action)
{
	if (failure)
		errx(1, "cannot %s: %s", action, failure);
}

/* One to one, and neighbours end up far apart. */
static uint64_t scatter(uint64_t number)
{
	return number * 0x9e3779b97f4a7c15;
}

static struct key key_of(uint64_t record)
{
	struct key key;

	snprintf(key.text, sizeof(key.text), "%016" PRIx64, scatter(record));
	return key;
}

static void make_value(uint64_t *value, uint64_t record, uint64_t version)
{
	value[0] = record;
	value[1] = version;
	for (int word = 2; word < VALUE_WORDS; word++)
		value[word] = scatter(record ^ version << 32) + scatter(word);
}

/* Returns the value's version. */
static uint64_t check_value(const char *key, const char *value, size_t bytes)
{
	uint64_t head[2], expected[VALUE_WORDS];

	if (!value || bytes != sizeof(expected))
		errx(1, "record %.*s is missing or has another size", KEY_BYTES, key);
	memcpy(head, value, sizeof(head));
	make_value(expected, head[0], head[1]);
	if (memcmp(value, expected, bytes) || memcmp(key, key_of(head[0]).text, KEY_BYTES))
		errx(1, "record %.*s is damaged", KEY_BYTES, key);
	return head[1];
}

static void put(uint64_t record, uint64_t version)
{
	uint64_t value[VALUE_WORDS];

	make_value(value, record, version);
	leveldb_put(db, writing, key_of(record).text, KEY_BYTES, (char *)value, sizeof(value), &failure);
	check("write");
}

static uint64_t get(uint64_t record)
{
	struct key key = key_of(record);
	size_t bytes;
	char *value = leveldb_get(db, reading, key.text, KEY_BYTES, &bytes, &failure);

	check("read");
	uint64_t version = check_value(key.text, value, bytes);

	leveldb_free(value);
	return version;
}

static void scan(uint64_t record, unsigned int length)
{
	leveldb_iterator_t *cursor = leveldb_create_iterator(db, reading);

	leveldb_iter_seek(cursor, key_of(record).text, KEY_BYTES);
	for (; length && leveldb_iter_valid(cursor); length--, leveldb_iter_next(cursor)) {
		size_t key_bytes, bytes;
		const char *value = leveldb_iter_value(cursor, &bytes);

		check_value(leveldb_iter_key(cursor, &key_bytes), value, bytes);
	}
	leveldb_iter_get_error(cursor, &failure);
	check("scan");
	leveldb_iter_destroy(cursor);
}

/* For each rank, the weight of it and of all that are more popular. */
static double *zipf_weights(uint64_t ranks)
{
	double *weights = calloc(ranks, sizeof(*weights)), sum = 0;

	if (!weights)
		err(1, "cannot weigh the records");
	for (uint64_t rank = 0; rank < ranks; rank++)
		weights[rank] = sum += pow(rank + 1, -ZIPF_EXPONENT);
	return weights;
}

static uint64_t draw_rank(const double *weights, uint64_t ranks)
{
	double point = drand48() * weights[ranks - 1];
	uint64_t low = 0, high = ranks - 1;

	while (low < high) {
		uint64_t middle = low + (high - low) / 2;

		if (weights[middle] < point)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static void run_mix(const struct mix *mix, uint64_t records, uint64_t operations)
{
	double *weights = zipf_weights(records);
	uint64_t inserted = 0;

	srand48(mix->name[0]);
	for (uint64_t done = 0; done < operations; done++) {
		uint64_t rank = draw_rank(weights, records);
		uint64_t record = mix->favours_latest ? records + inserted - 1 - rank : rank;
		int dice = lrand48() % 100;

		if ((dice -= mix->updates) < 0)
			put(record, done);
		else if ((dice -= mix->inserts) < 0)
			put(records + inserted++, 0);
		else if ((dice -= mix->scans) < 0)
			scan(record, 1 + lrand48() % LONGEST_SCAN);
		else if ((dice -= mix->read_updates) < 0)
			put(record, get(record) + 1);
		else
			get(record);
	}
	free(weights);
}

static const struct mix *find_mix(const char *name)
{
	for (size_t index = 0; index < sizeof(mixes) / sizeof(*mixes); index++)
		if (!strcmp(mixes[index].name, name))
			return &mixes[index];
	errx(2, "there is no phase %s", name);
}

int main(int argc, char **argv)
{
	uint64_t records = argc == 5 ? strtoull(argv[3], NULL, 10) : 0;

	if (!records)
		errx(2, "usage: ycsb DIR PHASE RECORDS OPERATIONS");

	bool loads = !strcmp(argv[2], "load");
	leveldb_options_t *options = leveldb_options_create();

	leveldb_options_set_create_if_missing(options, loads);
	leveldb_options_set_compression(options, leveldb_no_compression);
	db = leveldb_open(options, argv[1], &failure);
	check("open the database");
	reading = leveldb_readoptions_create();
	writing = leveldb_writeoptions_create();

	if (loads)
		for (uint64_t record = 0; record < records; record++)
			put(record, 0);
	else if (!strcmp(argv[2], "check"))
		for (uint64_t record = 0; record < records; record++)
			get(record);
	else
		run_mix(find_mix(argv[2]), records, strtoull(argv[4], NULL, 10));
	leveldb_close(db);
	return 0;
}
