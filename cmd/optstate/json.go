package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"unicode/utf16"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/optstate/optstate/client"
)

type object = map[string]any

func printJSON(value any) error {
	if message, ok := value.(proto.Message); ok {
		value = plain(message)
	}
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	// The encoder lets some control characters through, and they can occur only inside strings.
	var b strings.Builder
	for _, r := range string(encoded) + "\n" {
		if r == '\n' || strconv.IsPrint(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	_, err = os.Stdout.WriteString(b.String())
	return err
}

// plain returns a message under its field names. Unlike protojson it keeps steps and sizes as numbers, so
// that scripts can compare them, and spells types and durability as the flags and tables do.
func plain[M proto.Message](message M) object {
	m, fields := message.ProtoReflect(), object{}
	for all, i := m.Descriptor().Fields(), 0; i < all.Len(); i++ {
		field := all.Get(i)
		switch value, name := m.Get(field), string(field.Name()); {
		case field.IsList():
			items := make([]any, value.List().Len())
			for i := range items {
				items[i] = plainValue(field, value.List().Get(i))
			}
			fields[name] = items
		case field.IsMap():
			entries := object{}
			value.Map().Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
				entries[key.String()] = plainValue(field.MapValue(), value)
				return true
			})
			fields[name] = entries
		case !field.HasPresence() || m.Has(field):
			fields[name] = plainValue(field, value)
		}
	}
	return fields
}

func plainValue(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	switch v := value.Interface().(type) {
	case float64:
		return plainNumber(v)
	case protoreflect.EnumNumber:
		if field.Name() == "durability" {
			return durabilityName(client.Durability(v))
		}
		return enumWords(field.Enum(), v)
	case protoreflect.Message:
		switch known := v.Interface().(type) {
		case *timestamppb.Timestamp:
			return known.AsTime()
		case *durationpb.Duration:
			return known.AsDuration().Seconds()
		default:
			return plain(known)
		}
	default:
		return v
	}
}

// enumName returns a value of the protocol as a word, such as "late".
func enumName(value protoreflect.Enum) string { return enumWords(value.Descriptor(), value.Number()) }

func enumWords(enum protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	value := enum.Values().ByNumber(number)
	if value == nil {
		return sprint(number)
	}
	prefix := strings.TrimSuffix(string(enum.Values().ByNumber(0).Name()), "UNSPECIFIED")
	return strings.ToLower(strings.TrimPrefix(string(value.Name()), prefix))
}

// plainNumber returns NaN and the infinities, which JSON lacks, as strings.
func plainNumber(value float64) any {
	if math.IsNaN(value) || math.IsInf(value, 0) {
		return fmt.Sprint(value)
	}
	return value
}
