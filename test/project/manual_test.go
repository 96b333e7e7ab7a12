package project

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func withoutSpacing(code string) string { return strings.Join(strings.Fields(code), " ") }

func TestGoCodeInTheManualIsCompiled(t *testing.T) {
	compiled := withoutSpacing(strings.Join(slices.Collect(maps.Values(files(t, ".go"))), "\n"))
	blocks := 0
	for page, text := range files(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			blocks++
			assert.True(t, strings.Contains(compiled, withoutSpacing(block[1])), "%s: no Go file holds\n%s", page, block[1])
		}
	}
	assert.Positive(t, blocks)
}

func TestLinksInTheManualLeadSomewhere(t *testing.T) {
	pages := files(t, ".md")
	link, code := regexp.MustCompile(`\]\(([^)#\s]*)(?:#([^)]*))?\)`), regexp.MustCompile("(?s)```.*?```|`[^`\n]*`")
	for page, text := range pages {
		for _, match := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			target := page
			if strings.Contains(match[1], "://") {
				continue
			} else if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			_, err := os.Stat(target)
			assert.NoError(t, err, page)
			if match[2] != "" {
				assert.Contains(t, anchors(pages[target]), match[2], "%s links to %s", page, target)
			}
		}
	}
}

func anchors(page string) (names []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		plain := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		names = append(names, strings.ReplaceAll(plain, " ", "-"))
	}
	return names
}

func TestTheManualHasFewPagesAndTheReadmeListsThem(t *testing.T) {
	const mostPages = 21 // a new feature goes on the page that its reader already needs
	texts, pages := files(t, ".md"), 0
	for path := range texts {
		if filepath.Base(filepath.Dir(path)) == "docs" {
			pages++
			assert.Contains(t, texts[filepath.Join(root, "README.md")], "(docs/"+filepath.Base(path)+")")
		}
	}
	assert.Positive(t, pages)
	assert.LessOrEqual(t, pages, mostPages)
}

func TestPagesThatCommentsNameExist(t *testing.T) {
	page := regexp.MustCompile(`docs/[\w-]+\.md`)
	for path, text := range files(t, ".go") {
		for _, name := range page.FindAllString(text, -1) {
			assert.FileExists(t, filepath.Join(root, name), path)
		}
	}
}

// Names in prose are not compiled, so this catches those that a rename leaves behind.
func TestNamesInTheManualExist(t *testing.T) {
	sources := map[string]string{} // by package name
	for path, text := range files(t, ".go") {
		if !strings.HasSuffix(path, "_test.go") {
			sources[filepath.Base(filepath.Dir(path))] += regexp.MustCompile(`//.*`).ReplaceAllString(text, "")
		}
	}
	var packages []string
	for _, pkg := range slices.Concat(rows...) {
		packages = append(packages, filepath.Base(pkg))
	}
	name := regexp.MustCompile(`[^\w.:/](` + strings.Join(packages, "|") + `)\.([A-Z]\w*)`)
	for page, text := range files(t, ".md") {
		prose := regexp.MustCompile("(?s)```.*?```").ReplaceAllString(text, "")
		for _, match := range name.FindAllStringSubmatch(prose, -1) {
			assert.True(t, regexp.MustCompile(`\b`+match[2]+`\b`).MatchString(sources[match[1]]),
				"%s names %s.%s", page, match[1], match[2])
		}
	}
}

func TestEveryPublicPackageHasAnExample(t *testing.T) {
	withExample := map[string]bool{}
	for path, text := range files(t, "_test.go") {
		if strings.Contains(text, "\nfunc Example") {
			withExample[filepath.Dir(path)] = true
		}
	}
	for _, pkg := range slices.Concat(rows...) {
		assert.True(t, withExample[filepath.Join(root, pkg)], pkg)
	}
}
